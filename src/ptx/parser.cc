// Parses the directives, declarations and statements of a module.
#include <algorithm>
#include <array>
#include <charconv>

#include "base/finding.h"
#include "ptx/values.h"

namespace sim::ptx {
namespace {

constexpr uint64_t kMaxVariableBytes = uint64_t{1} << 32;

class Parser {
 public:
  explicit Parser(Module& module) : module_(module), lexer_(module.text) {}

  void ParseModule() {
    lexer_.Expect(".version");
    lexer_.Expect(Token::kNumber, "a version");
    ParseTarget();
    if (!lexer_.Accept(".address_size") || !lexer_.Accept("64")) {
      Unsupported("a module without `.address_size 64`");
    }
    while (lexer_.Peek().kind != Token::kEnd) {
      if (AcceptAnnotation()) continue;
      const bool is_extern = lexer_.Accept(".extern");
      if (lexer_.At(".visible") || lexer_.At(".weak") || lexer_.At(".common")) lexer_.Take();
      if (lexer_.At(".entry") || lexer_.At(".func")) {
        ParseFunction();
      } else {
        for (Variable& variable : ParseDeclaration()) AddGlobal(std::move(variable), is_extern);
      }
    }
  }

 private:
  [[noreturn]] void Unsupported(const std::string& what) const {
    Reject("unsupported", Str("PTX line ", lexer_.Peek().line, ": ", what, " is not modelled"));
  }

  void ParseTarget() {
    lexer_.Expect(".target");
    do {
      const std::string_view name = lexer_.Expect(Token::kName, "a target");
      if (name.starts_with("sm_")) {
        std::from_chars(name.data() + 3, name.data() + name.size(), module_.sm);
      } else if (name != "debug" && name != "texmode_unified" && name != "texmode_independent") {
        Unsupported(Str("the target option ", name));
      }
    } while (lexer_.Accept(","));
    if (module_.sm <= 0) lexer_.Error(".target must name an architecture, such as sm_100a");
  }

  // Directives that do not affect execution.
  bool AcceptAnnotation() {
    if (lexer_.Peek().kind != Token::kDirective) return false;
    if (lexer_.At(".loc")) {
      ParseLocation();
    } else if (lexer_.Accept(".file")) {
      std::string& path = module_.files[ParseCount(lexer_, "a file index", UINT32_MAX)];
      const std::string_view quoted = lexer_.Expect(Token::kString, "a file name");
      path = Unescape(quoted);
      while (lexer_.Accept(",")) lexer_.Expect(Token::kNumber, "a number");
    } else if (lexer_.Accept(".pragma")) {
      SkipPast(";");
    } else if (lexer_.Accept(".section")) {
      SkipPast("}");
    } else {
      return false;
    }
    return true;
  }

  static std::string Unescape(std::string_view quoted) {
    std::string text;
    for (size_t i = 0; i < quoted.size(); ++i) {
      const std::string_view digits = quoted.substr(i + 1, 3);
      uint8_t byte = 0;
      if (quoted[i] != '\\') {
        text += quoted[i];
      } else if (std::from_chars(digits.begin(), digits.end(), byte, 8).ptr == digits.end()) {
        text += static_cast<char>(byte);
        i += digits.size();
      } else {
        text += quoted[++i];
      }
    }
    return text;
  }

  void SkipPast(std::string_view text) {
    while (!lexer_.Accept(text)) {
      if (lexer_.Take().kind == Token::kEnd) lexer_.Expect(text);
    }
  }

  using Position = std::array<uint64_t, 3>;  // File, line and column.

  Position ParsePosition() {
    Position position;
    for (uint64_t& part : position) part = ParseCount(lexer_, "a source position", INT32_MAX);
    return position;
  }

  // Inlined code is attributed to its outermost call, which is the line that the user wrote.
  void ParseLocation() {
    lexer_.Take();
    const Position here = ParsePosition();
    Position outermost = here;
    while (lexer_.Accept(",")) {
      if (lexer_.Accept("inlined_at")) {
        outermost = ParsePosition();
        if (auto it = outermost_.find(outermost); it != outermost_.end()) outermost = it->second;
      } else {
        lexer_.Expect("function_name");
        ParseValue(lexer_);
      }
    }
    outermost_[here] = outermost;
    if (outermost[1] != 0) source_ = {outermost[0], static_cast<int>(outermost[1])};
  }

  void AddGlobal(Variable variable, bool is_extern) {
    if (variable.kind < Variable::kShared) Unsupported(Str(variable.name, " at module scope"));
    variable.is_extern = is_extern;
    auto [it, fresh] = module_.variable_index.emplace(variable.name, module_.variables.size());
    if (fresh) {
      module_.variables.push_back(std::move(variable));
    } else if (module_.variables[it->second].is_extern) {
      module_.variables[it->second] = std::move(variable);
    } else if (!is_extern) {
      lexer_.Error(Str(variable.name, " is declared twice"));
    }
  }

  // The state space, type and qualifiers that precede a variable's name.
  Variable ParseVariableType() {
    constexpr std::string_view kKinds[] = {".reg",    ".param",  ".local",
                                           ".shared", ".global", ".const"};
    auto kind_here = [&] { return std::ranges::find(kKinds, lexer_.Peek().text) - kKinds; };
    if (lexer_.Peek().kind != Token::kDirective) lexer_.Expected("a declaration");
    if (kind_here() == std::ssize(kKinds)) Unsupported(Str("the directive ", lexer_.Peek().text));
    Variable variable;
    variable.kind = static_cast<Variable::Kind>(kind_here());
    variable.line = lexer_.Take().line;
    std::optional<Type> type;
    bool pointer = false;  // What follows `.ptr` describes the memory pointed to.
    while (lexer_.Peek().kind == Token::kDirective) {
      if (lexer_.Accept(".align")) {
        const uint64_t align = ParseCount(lexer_, "an alignment", 1 << 16);
        if (!std::has_single_bit(align)) lexer_.Error("an alignment must be a power of two");
        if (!pointer) variable.align = align;
      } else if (lexer_.At(".ptr") || (pointer && kind_here() < std::ssize(kKinds))) {
        pointer = true;
        lexer_.Take();
      } else if (lexer_.Accept(".attribute")) {
        lexer_.Expect("(");
        if (!lexer_.Accept(".managed")) Unsupported(Str("the attribute ", lexer_.Peek().text));
        lexer_.Expect(")");
        variable.is_managed = true;
      } else if (lexer_.At(".v2") || lexer_.At(".v4")) {
        variable.vector = lexer_.Take().text[2] - '0';
      } else if (!type && (type = ParseType(lexer_.Peek().text.substr(1)))) {
        lexer_.Take();
      } else {
        Unsupported(Str("a variable with ", lexer_.Peek().text));
      }
    }
    if (!type) lexer_.Expected("a type");
    variable.type = *type;
    variable.size = Bytes(*type) * variable.vector;
    if (variable.size == 0 && (variable.kind != Variable::kRegister || *type != Type::kPred)) {
      lexer_.Error(Str("a variable cannot have the type .", Info(*type).name));
    }
    variable.align = std::max<uint32_t>(variable.align, variable.size);
    return variable;
  }

  Variable ParseVariable(Variable variable) {
    variable.name = lexer_.Expect(Token::kName, "a name");
    if (variable.kind == Variable::kRegister) {
      if (lexer_.Accept("<")) {
        variable.range = ParseCount(lexer_, "a register count", UINT32_MAX);
        lexer_.Expect(">");
      }
      return variable;
    }
    bool unsized = false;
    while (lexer_.Accept("[")) {
      variable.is_array = true;
      if (lexer_.At("]")) {
        unsized = true;
      } else {
        const uint64_t limit = kMaxVariableBytes / std::max<uint64_t>(variable.size, 1);
        variable.size *= ParseCount(lexer_, "an array's length", limit);
      }
      lexer_.Expect("]");
    }
    if (variable.kind >= Variable::kGlobal && lexer_.Accept("=")) {
      Value value = ParseValue(lexer_);
      variable.initializer = value.kind == Value::kVector ? value.items : std::vector{value};
    }
    const uint64_t initialized = variable.initializer.size() * Bytes(variable.type);
    if (unsized) variable.size = initialized;
    if (initialized > variable.size) lexer_.Error(Str(variable.name, " has too many initializers"));
    return variable;
  }

  std::vector<Variable> ParseDeclaration() {
    const Variable common = ParseVariableType();
    std::vector<Variable> variables;
    do {
      variables.push_back(ParseVariable(common));
    } while (lexer_.Accept(","));
    lexer_.Expect(";");
    return variables;
  }

  std::vector<Variable> ParseParameters() {
    std::vector<Variable> parameters;
    if (!lexer_.Accept("(") || lexer_.Accept(")")) return parameters;
    do {
      parameters.push_back(ParseVariable(ParseVariableType()));
      if (parameters.back().kind > Variable::kParam) lexer_.Error("a parameter must be a .param");
    } while (lexer_.Accept(","));
    lexer_.Expect(")");
    return parameters;
  }

  Dim3 ParseDim3() {
    Dim3 dim;
    for (uint32_t* extent : {&dim.x, &dim.y, &dim.z}) {
      *extent = ParseCount(lexer_, "an extent", 1 << 16);
      if (!lexer_.Accept(",")) break;
    }
    return dim;
  }

  Attributes ParseAttributes() {
    Attributes attributes;
    while (lexer_.Peek().kind == Token::kDirective) {
      if (AcceptAnnotation() || lexer_.Accept(".noreturn")) continue;
      const std::string_view name = lexer_.Take().text;
      if (name == ".reqntid") {
        attributes.required_block = ParseDim3();
      } else if (name == ".maxntid") {
        attributes.max_threads = ParseDim3().Count();
      } else if (name == ".reqnctapercluster") {
        attributes.required_cluster = ParseDim3();
      } else if (name == ".maxnreg") {
        attributes.max_registers = ParseCount(lexer_, name, 1 << 16);
      } else if (name == ".minnctapersm") {
        attributes.min_ctas_per_sm = ParseCount(lexer_, name, 1 << 16);
      } else if (name == ".maxclusterrank") {
        attributes.max_cluster_size = ParseCount(lexer_, name, 1 << 16);
      } else if (name == ".explicitcluster") {
        attributes.explicit_cluster = true;
      } else if (name != ".blocksareclusters") {  // A grid is always given in CTAs here.
        Unsupported(Str("the directive ", name));
      }
    }
    return attributes;
  }

  void ParseFunction() {
    Function function;
    function.is_kernel = lexer_.Take().text == ".entry";
    if (!function.is_kernel) function.results = ParseParameters();
    function.name = lexer_.Expect(Token::kName, "a function's name");
    function.parameters = ParseParameters();
    source_ = {};
    function.attributes = ParseAttributes();
    if (!lexer_.Accept(";")) {
      ParseBlock(function, nullptr, 0);
      const int line = function.body.empty() ? lexer_.Peek().line : function.body.back().line;
      function.body.push_back({"ret", {}, {}, function.blocks[0].get(), line, source_});
    }
    Function& known = module_.functions[function.name];
    if (known.blocks.empty()) {
      known = std::move(function);
    } else if (!function.blocks.empty()) {
      lexer_.Error(Str(function.name, " is defined twice"));
    }
  }

  void ParseBlock(Function& function, const Block* parent, int depth) {
    if (depth > kMaxNesting) lexer_.Error("braces are nested too deeply");
    lexer_.Expect("{");
    Block& block = *function.blocks.emplace_back(std::make_unique<Block>());
    block.parent = parent;
    while (!lexer_.Accept("}")) {
      if (AcceptAnnotation() || lexer_.Accept(";")) continue;
      if (lexer_.At("{")) {
        ParseBlock(function, &block, depth + 1);
      } else if (lexer_.Peek().kind == Token::kDirective) {
        for (Variable& variable : ParseDeclaration()) Declare(block, variable);
      } else {
        ParseStatement(function, block);
      }
    }
  }

  void Declare(Block& block, const Variable& variable) {
    if (variable.kind >= Variable::kGlobal) Unsupported("a global variable inside a function");
    if (!(variable.range ? block.ranges : block.variables)
             .emplace(variable.name, variable)
             .second) {
      lexer_.Error(Str(variable.name, " is declared twice"));
    }
  }

  void ParseLabel(Function& function, Block& block, std::string_view name) {
    if (lexer_.Accept(".branchtargets")) {
      block.branch_targets[name] = ParseValues(lexer_, ";");
    } else if (lexer_.Accept(".callprototype") || lexer_.Accept(".calltargets")) {
      SkipPast(";");  // The indirect call that names it is refused if a kernel contains it.
    } else if (!block.labels.emplace(name, function.body.size()).second) {
      lexer_.Error(Str("the label ", name, " is defined twice"));
    }
  }

  void ParseStatement(Function& function, Block& block) {
    Statement statement{"", {}, {}, &block, lexer_.Peek().line, source_};
    if (lexer_.Accept("@")) statement.guard = ParseValue(lexer_);
    const std::string_view name = lexer_.Expect(Token::kName, "an instruction");
    if (!statement.guard && lexer_.Accept(":")) return ParseLabel(function, block, name);
    statement.opcode = name;
    while (lexer_.Peek().kind == Token::kDirective) statement.opcode += lexer_.Take().text;
    if (name.substr(0, name.find('.')) != "call") {
      statement.operands = ParseValues(lexer_, ";");
    } else {
      do {
        statement.operands.push_back(
            lexer_.Accept("(") ? Value{Value::kList, false, "", 0, ParseValues(lexer_, ")")}
                               : ParseValue(lexer_));
      } while (lexer_.Accept(","));
      lexer_.Expect(";");
    }
    function.body.push_back(std::move(statement));
  }

  Module& module_;
  Lexer lexer_;
  SourceLine source_;
  std::map<Position, Position> outermost_;
};

}  // namespace

std::shared_ptr<const Module> Parse(std::string text) {
  auto module = std::make_shared<Module>();
  module->text = std::move(text);
  Parser(*module).ParseModule();
  return module;
}

}  // namespace sim::ptx
