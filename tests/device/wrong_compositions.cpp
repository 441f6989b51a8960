// Each of these must fail to compile with one error. CMakeLists.txt has the sentences.

#include "tilewright/aicore.hpp"
#include "tilewright/distributed.hpp"

using Gemm = tw::Gemm<tw::f32, tw::bf16, tw::f32>;

tw::Status compose(tw::Matrix<tw::f32> a, tw::Matrix<tw::bf16> b) {
#if defined(WRONG_PART)
  return Gemm::with<int>{}.can_implement(a, b, a);
#elif defined(WRONG_OPERAND)
  return Gemm{}.run(a, a, a);
#elif defined(WRONG_EPILOGUE)
  return Gemm{}.run(a, b, a, [](const auto& x) { return x; });
#elif defined(WRONG_LAMBDA)
  return Gemm{}.run(a, b, a, tw::map(tw::acc, [](float x) { return x; }));
#elif defined(WRONG_ELEMENT)
  return tw::Gemm<double, tw::bf16, tw::f32>{}.can_implement(a, b, a);
#elif defined(WRONG_PATTERN)
  return tw::invalid_value(sizeof(tw::dist::GatherGemm<tw::dist::AllReduce>));
#elif defined(WRONG_STAGES)
  return Gemm::with<tw::pipeline::PreloadAsync<1> >{}.can_implement(a, b, a);
#elif defined(WRONG_VARIANT)
  return tw::Attention<tw::f32>::with<tw::schedule::StreamK<> >{}.can_implement(a, a, a, a);
#elif defined(WRONG_CHIP_TYPES)
  return Gemm::with<tw::arch::AtlasA2>{}.run(a, b, a);
#elif defined(WRONG_CHIP_POLICY)
  return tw::Gemm<tw::f32, tw::f32, tw::f32>::with<tw::pipeline::FewRows>::with<tw::arch::AtlasA2>{}
      .run(a, a, a);
#elif defined(WRONG_CHIP_OPERATOR)
  return tw::invalid_value(sizeof(tw::Ffn<tw::f32>::with<tw::arch::AtlasA2>));
#else
  return Gemm{}.can_implement(a, b, a);
#endif
}
