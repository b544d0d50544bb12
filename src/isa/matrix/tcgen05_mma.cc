// The forms of tcgen05.mma.
#include "isa/issue.h"
#include "isa/matrix/mma.h"

namespace sim {
namespace {

void TakeBlockScale(Decoder& d, MmaForm& form) {
  d.Expect("block_scale");
  if (form.kind == MmaKind::kMxF8F6F4) {
    d.Choose({"scale_vec::1X", "block32"});
    form.scale_block = 32;
  } else if (d.Accept("scale_vec::2X")) {
    form.scale_count = 2;
  } else if (form.kind == MmaKind::kMxF4) {
    d.Accept("block32");
    form.scale_block = 32;
  } else if (d.Accept("scale_vec::4X")) {
    form.scale_count = 4;
  } else {
    form.scale_block = 16 << d.ExpectOneOf({"block16", "block32"});
  }
}

// A collector buffer only saves a reload of an operand that may not change meanwhile.
void SkipCollector(Decoder& d, bool weight_stationary) {
  for (std::string_view buffer : {"a", "b0", "b1", "b2", "b3"}) {
    if ((buffer != "a") != weight_stationary) continue;
    for (const char* use : {"fill", "use", "lastuse", "discard"}) {
      if (d.Accept(Str("collector::", buffer, "::", use))) return;
    }
  }
}

MmaForm TakeModifiers(Decoder& d) {
  MmaForm form{MmaKind(d.ExpectOneOf({"kind::f16", "kind::tf32", "kind::f8f6f4", "kind::i8",
                                      "kind::mxf8f6f4", "kind::mxf4", "kind::mxf4nvf4"}))};
  form.cta_group = TakeCtaGroup(d);
  form.sparse = d.Accept("sp");
  if (form.scaled()) {
    TakeBlockScale(d, form);
  } else {
    form.weight_stationary = form.cta_group == 1 && d.Accept("ws");
    form.shift_a = !form.weight_stationary && d.Accept("ashift");
  }
  SkipCollector(d, form.weight_stationary);
  return form;
}

// Appends the operands in the order of `MmaOperand`.
void DecodeMma(Decoder& d) {
  MmaForm form = TakeModifiers(d);
  auto address_if = [&](bool present) { present ? d.Address() : d.Constant(Type::kB32, 0); };
  d.Address();
  form.a_in_tmem = d.Peek() == Decoder::Next::kAddress;
  if (form.shift_a && !form.a_in_tmem) d.Refuse(".ashift needs A in tensor memory");
  form.a_in_tmem ? d.Address() : d.Src(Type::kB64);
  d.Src(Type::kB64);
  address_if(form.sparse);
  d.Src(Type::kB32);
  address_if(form.scaled());
  address_if(form.scaled());
  if (!form.scaled() && !form.weight_stationary && d.Peek() == Decoder::Next::kVector) {
    d.SrcVector(Type::kB32, 4 * form.cta_group);
  }
  while (d.inst.ops.size() < kMmaAccumulate) d.Constant(Type::kB32, 0);
  d.Src(Type::kPred);
  form.weight_stationary&& d.More() ? d.Src(Type::kB64) : d.Constant(Type::kB64, 0);
  if (form.kind <= MmaKind::kTF32 && !form.weight_stationary && d.More()) {
    int64_t shift = d.Immediate();
    if (shift < 0 || shift > 15) d.Refuse(Str("scale-input-d must be 0 to 15, not ", shift));
    form.d_shift = shift;
  }
  d.Attach(form);
  d.inst.traits.role = Role::kTensorMma;
  IssuePerLane<Mma>(d, AsyncKind::kTensor);
}

const Family kFamily{{"tcgen05.mma", DecodeMma}};

}  // namespace
}  // namespace sim
