// wgmma.mma_async. Each warp computes its own 16 rows, in place, from what it reads when the work
// completes.
#include "isa/matrix/wgmma.h"

#include <algorithm>

#include "isa/issue.h"
#include "isa/matrix/fragments.h"
#include "isa/matrix/mma_math.h"
#include "isa/shared_tile.h"
#include "machine/backlog.h"
#include "program/linker.h"

namespace sim {
namespace {

constexpr int kRows = 16;
constexpr int kRowBytes = 32;  // Of A, as stored.

// The operands after A's, counted from the end.
enum Trailing { kKeepD = 1, kMetadata, kDescriptorB, kDescriptorA };

const Operand& At(const Inst& inst, Trailing operand) { return inst.ops.end()[-operand]; }

uint64_t Descriptor(Warp& warp, const Inst& inst, Trailing operand) {
  const uint64_t* row = warp.U64(At(inst, operand));
  const int other = std::find_if(row, row + kWarpSize, [&](auto x) { return x != row[0]; }) - row;
  if (other < kWarpSize) {
    Fail({warp, other, inst}, "mma-descriptor/divergent",
         Str("its matrix descriptor is ", Hex{row[other]}, ", but lane 0 has ", Hex{row[0]}));
  }
  return row[0];
}

// One wgmma, with the operands that it took at its issue.
class Product {
 public:
  // Appends the chunks of shared memory that it reads to `tile`: A's, if any, then B's.
  Product(const Agent& agent, const WarpgroupStep& step, SharedTile& tile)
      : inst_(agent.inst), form_(inst_.Attached<WgmmaForm>()), keep_d_(step.keep_d) {
    // `count` rows of A or columns of B from `first` on, each of `bytes`.
    auto locate = [&](uint64_t bits, bool transposed, int first, int count, int bytes) {
      constexpr int kPerChunk = kChunk / 2;  // Only 16-bit types can be transposed.
      const auto descriptor = MatrixDescriptor::OfWgmma(agent, bits);
      const SharedTile part =
          transposed ? descriptor.MNMajor(bytes / 2, count / kPerChunk, first / kPerChunk)
                     : descriptor.KMajor(agent, first, count, bytes / kChunk);
      tile.chunks.insert(tile.chunks.end(), part.chunks.begin(), part.chunks.end());
    };
    const Arithmetic& types = form_.arithmetic;
    if (form_.a_registers) {
      GatherFactor(agent.warp, form_.A(inst_).data(), kRows, kRowBytes, a_registers_);
    } else {
      locate(step.a_descriptor, form_.transpose_a, agent.warp.index % 4 * kRows, kRows, kRowBytes);
    }
    locate(step.b_descriptor, form_.transpose_b, 0, form_.n, form_.k * types.b.bits / 8);
    if (form_.sparse) {
      sparsity_ = std::make_unique<Sparsity>(agent, At(inst_, kMetadata), form_.selector, types.a,
                                             form_.k, /*ordered=*/false);
    }
  }

  uint64_t multiply_adds() const { return kRows * form_.n * form_.k; }

  // Whether `next` adds to the same accumulators, which can then stay out of the registers.
  bool Feeds(const Product& next) const {
    return next.keep_d_ && form_.arithmetic.d == next.form_.arithmetic.d &&
           std::ranges::equal(form_.D(inst_), next.form_.D(next.inst_), {}, &Operand::offset,
                              &Operand::offset);
  }

  // `shared` has the bytes of its chunks. Returns their end. `fed` and `feeds` are what `Feeds`
  // says of the product before and of the one after.
  const uint8_t* Compute(OperandRows warp, const uint8_t* shared, bool fed, bool feeds) const {
    static thread_local const auto scratch = std::make_unique_for_overwrite<Scratch>();
    Scratch& s = *scratch;
    const Arithmetic& arithmetic = form_.arithmetic;
    const int n = form_.n, stored_k = 8 * kRowBytes / arithmetic.a.bits;
    LoadA(form_.a_registers ? a_registers_ : shared, stored_k, s);
    if (!form_.a_registers) shared += kRows * kRowBytes;
    WidenElements(arithmetic.b, shared, form_.k * n, s.values);
    Panel& b = Panel::Scratch();
    b.Fill(arithmetic.b, s.values, form_.k, n, form_.transpose_b);

    if (!keep_d_) {
      std::fill_n(s.d, kRows * n, 0);
    } else if (!fed) {
      GatherAccumulators(warp, inst_.ops.data(), arithmetic.d, kRows, n, s.d);
    }
    b.MultiplyAdd(arithmetic, {s.a, kRows, stored_k, sparsity_ ? sparsity_->RowsOfB(0) : nullptr},
                  s.d);
    if (!feeds) ScatterAccumulators(warp, inst_.ops.data(), arithmetic.d, kRows, n, s.d);
    return shared + form_.k * n * arithmetic.b.bits / 8;
  }

 private:
  struct alignas(64) Scratch {
    float values[Panel::kMaxK * Panel::kMaxN];  // In the order of shared memory.
    float a[kRows * Panel::kMaxK];
    uint32_t d[kRows * Panel::kMaxN];
  };

  void LoadA(const uint8_t* bytes, int k, Scratch& s) const {
    WidenElements(form_.arithmetic.a, bytes, kRows * k, form_.transpose_a ? s.values : s.a);
    if (form_.transpose_a) Transpose(s.values, k, kRows, s.a, k);
    if (form_.negate) std::transform(s.a, s.a + kRows * k, s.a, std::negate());
  }

  const Inst& inst_;
  const WgmmaForm& form_;
  bool keep_d_;
  uint8_t a_registers_[kRows * kRowBytes];
  std::unique_ptr<Sparsity> sparsity_;
};

// The arithmetic of a chain.
struct Products : Backlog::Task {
  Products(const Warp& warp, std::vector<Product> list, size_t shared_bytes)
      : warp(warp),
        list(std::move(list)),
        shared(std::make_unique_for_overwrite<uint8_t[]>(shared_bytes)) {}

  void Run() const override {
    const uint8_t* next = shared.get();
    bool fed = false;
    for (size_t i = 0; i < list.size(); ++i) {
      const bool feeds = i + 1 < list.size() && list[i].Feeds(list[i + 1]);
      next = list[i].Compute(warp, next, std::exchange(fed, feeds), feeds);
    }
  }

  const OperandRows warp;
  const std::vector<Product> list;
  const std::unique_ptr<uint8_t[]> shared;  // The chunks of each in turn.
};

// Consecutive wgmmas that no synchronization separates. One step along K reads a short piece of
// every row, and a chain whole rows, which the race detector checks much faster.
class Chain : public AsyncOp {
 public:
  struct Latest : Extension {
    Chain* unfinished = nullptr;
  };

  Chain(Warp& warp, const Inst& inst) : AsyncOp(warp, kAllLanes, inst) {}

  void Add(const WarpgroupStep& step) {
    products_.emplace_back(Agent{warp, 0, *step.inst}, step, tile_);
  }

  void Complete() override {
    if (Chain*& latest = warp.state.Get<Latest>().unfinished; latest == this) latest = nullptr;
    uint64_t multiply_adds = 0;
    for (const Product& product : products_) multiply_adds += product.multiply_adds();
    auto task = std::make_unique<Products>(warp, std::move(products_), tile_.bytes());
    tile_.Read(agent(), warp.cta, task->shared.get());
    Backlog& backlog = warp.state.Get<Backlog>();
    backlog.Add(warp.machine, std::move(task), multiply_adds);
    // Lanes that are blocked in such a use will go on with it, and not wait for the backlog again.
    if (warp.state.Get<WgmmaProgress>().touched_in_flight) backlog.Finish();
  }

 private:
  std::vector<Product> products_;
  SharedTile tile_;
};

// Sets `kJoinsChain`. Findings name a chain's first wgmma, so all must come from one line of the
// user's source.
void FindChains(Kernel& kernel) {
  const std::vector<Position> positions = Positions(kernel);
  const Origin* previous = nullptr;
  for (size_t pc = 0; pc < kernel.code.size(); ++pc) {
    Inst& inst = kernel.code[pc];
    if (pc && positions[pc].block != positions[pc - 1].block) previous = nullptr;
    if (inst.traits.async == AsyncKind::kWgmma) {
      const Origin& origin = *inst.origin;
      if (previous && previous->line == origin.line && previous->file == origin.file) {
        inst.mode |= kJoinsChain;
      }
      previous = inst.guarded || !origin.line ? nullptr : &origin;
    } else if (inst.traits.role == Role::kBarrier || inst.ops.empty() || !inst.ops[0].written ||
               std::ranges::any_of(inst.ops, &Operand::is_address)) {
      previous = nullptr;  // It does more than compute in registers.
    }
  }
}

void Issue(Warp& warp, const Inst& inst, Mask lanes) {
  if (!WholeWarp(warp, inst, lanes)) return;
  if (inst.mode & kReadsAccumulator) warp.state.Get<Backlog>().Finish();
  WarpgroupStep step{&inst};
  if (!inst.Attached<WgmmaForm>().a_registers) {
    step.a_descriptor = Descriptor(warp, inst, kDescriptorA);
  }
  step.b_descriptor = Descriptor(warp, inst, kDescriptorB);
  const Mask keep_d = warp.Pred(At(inst, kKeepD));
  if (keep_d && keep_d != kAllLanes) {
    // An H100 does not apply each thread's scale-d to that thread's elements.
    Fail({warp, 0, inst}, "mma-descriptor/scale-d",
         Str("scale-d holds only in lanes ", LaneList(keep_d)));
  }
  step.keep_d = keep_d;
  JoinWarpgroup(warp, step);
  ClaimRegisters(warp, inst);
  WgmmaProgress& progress = warp.state.Get<WgmmaProgress>();
  progress.last_wgmma = &inst;
  progress.last_group = progress.commits + 1;
  Chain*& latest = warp.state.Get<Chain::Latest>().unfinished;
  if (inst.mode & kJoinsChain && latest) return latest->Add(step);
  auto chain = std::make_unique<Chain>(warp, inst);
  chain->Add(step);
  latest = chain.get();
  Defer(std::move(chain), /*after_earlier=*/true);
}

bool AreValidTypes(const Arithmetic& f) {
  using enum Type;
  const Type a = f.a.type, b = f.b.type, d = f.d.type;
  if (f.a.bits != f.b.bits) return false;
  if (!IsFloat(a)) return !IsFloat(b) && d == kS32 && (f.a.bits == 8 || f.a.bits == 1);
  if ((a == kF16 && b == kF16) || (IsFp8(f.a) && IsFp8(f.b))) return d == kF16 || d == kF32;
  return a == b && (a == kBF16 || a == kTF32) && d == kF32;
}

void TakeShapeAndTypes(Decoder& d, WgmmaForm& form) {
  Arithmetic& f = form.arithmetic;
  for (Element* element : {&f.d, &f.a, &f.b}) *element = TakeElement(d);
  if (!AreValidTypes(f) || (form.sparse && f.a.bits == 1)) d.Refuse("it has no such types");
  form.k = 8 * kRowBytes / f.a.bits * (form.sparse ? 2 : 1);
  for (int n = 8; n <= Panel::kMaxN && !form.n; n += f.d.type == Type::kS32 && n >= 32 ? 16 : 8) {
    if (d.Accept(Str("m64n", n, "k", form.k))) form.n = n;
  }
  if (!form.n) d.Refuse("it has no such shape for these types");
  if (f.a.bits == 1) {
    d.Expect("and");
    d.Expect("popc");
  } else if (f.d.type == Type::kS32) {
    f.saturate = d.Accept("satfinite");
  } else if (f.a.bits == 8) {
    f.fraction_bits = 13;
  }
}

// Takes an immediate that is `no` or `yes`.
bool TakeFlag(Decoder& d, const char* name, int no, int yes) {
  const int64_t value = d.Immediate();
  if (value != no && value != yes) {
    d.Refuse(Str(name, " must be ", no, " or ", yes, ", got ", value));
  }
  return value == yes;
}

void DecodeMultiply(Decoder& d) {
  if (d.sm() != 90) d.Refuse(Str("it needs sm_90a, and the target is sm_", d.sm()));
  WgmmaForm form;
  const Arithmetic& f = form.arithmetic;
  form.sparse = d.Accept("sp");
  d.Expect("sync");
  d.Expect("aligned");
  TakeShapeAndTypes(d, form);

  form.d_registers = d.DstVector(Type::kB32, FragmentRegisters(f.d, kRows * form.n));
  if (d.Peek() == Decoder::Next::kVector) {
    form.a_registers = d.SrcVector(Type::kB32, 4);
  } else {
    d.Src(Type::kB64);
  }
  d.Src(Type::kB64);
  if (form.sparse) {
    form.selector = Sparsity::TakeOperands(d, f.a, form.k);
  } else {
    d.Constant(Type::kB32, 0);
  }
  d.Src(Type::kPred);
  if (IsFloat(f.a.type)) {
    form.negate = TakeFlag(d, "the scale of A", 1, -1);
    form.negate ^= TakeFlag(d, "the scale of B", 1, -1);
  }
  if (f.a.bits == 16) {
    form.transpose_a = !form.a_registers && TakeFlag(d, "the transpose of A", 0, 1);
    form.transpose_b = TakeFlag(d, "the transpose of B", 0, 1);
  }

  for (const Operand& reg : std::span(d.inst.ops).first(form.d_registers + form.a_registers)) {
    if (reg.bank == Operand::kRegisters) d.linker().Pin(reg);
  }
  d.linker().RequirePass(WatchWgmmaRegisters);
  d.linker().RequirePass(FindChains);
  d.Attach(form);
  d.inst.traits.async = AsyncKind::kWgmma;
  d.inst.traits.collective = true;
  d.inst.exec = Issue;
}

const Family kFamily{{"wgmma.mma_async", DecodeMultiply}};

}  // namespace
}  // namespace sim
