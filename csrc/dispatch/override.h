// Stands in torch's dispatcher before an operator's Python kernel and the vendor's. Python answers
// once for each signature, and later calls follow that answer without it.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

#include <cstdlib>

#include "dispatch/packed_launch.h"

namespace npu_inductor {

struct Answer {
  enum Road { kVendor, kPython };
  SharedLaunch launch;
  Road otherwise;  // If there is no launch, or it is refused.
};

// The call that Python is serving.
struct Question {
  bool was_answered;
  size_t tensors;
  std::optional<Answer> answer;
};

inline thread_local Question* question = nullptr;
inline thread_local bool vendor_only = false;

inline bool Add(Signature& signature, const c10::IValue& value) {
  if (value.isTensor() && value.toTensor().defined()) return signature.Add(value.toTensor());
  if (value.isNone() || value.isTensor()) {
    signature.Add(kNone);
  } else if (value.isInt() || value.isBool()) {
    signature.Add(kInteger, value.isInt() ? value.toInt() : value.toBool());
  } else if (value.isDouble()) {
    signature.AddReal(value.toDouble());
  } else if (value.isString()) {
    signature.Add(kText, value.toStringRef().size());
    for (const char letter : value.toStringRef()) signature.words.push_back(letter);
  } else if (value.isList()) {
    signature.Add(kList, value.toListRef().size());
    for (const c10::IValue& item : value.toListRef()) {
      if (!Add(signature, item)) return false;
    }
  } else {
    return false;
  }
  return true;
}

class Override {
 public:
  explicit Override(const c10::OperatorHandle& op)
      : op_(op), vendor_(op.getComputedKernelForDispatchKey(kKey)) {}

  // Python's kernel has been registered since the constructor.
  static void Register(const std::shared_ptr<Override>& self) {
    self->python_ = self->op_.getComputedKernelForDispatchKey(kKey);
    auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Functor>(self));
    self->registration_ = c10::Dispatcher::singleton().registerImpl(
        self->op_.operator_name(), kKey, std::move(kernel), {}, nullptr, "torch_npu_inductor");
  }

  void Unregister() { registration_.reset(); }
  void Forget() { answers_.Clear(); }

 private:
  static constexpr c10::DispatchKey kKey = c10::DispatchKey::PrivateUse1;

  struct Functor : c10::OperatorKernel {
    explicit Functor(std::shared_ptr<Override> self) : self(std::move(self)) {}
    void operator()(const c10::OperatorHandle&, c10::DispatchKeySet keys, c10::Stack* stack) {
      std::shared_ptr(self)->Serve(keys, *stack);  // Another thread may unregister it meanwhile.
    }
    std::shared_ptr<Override> self;
  };

  void Serve(c10::DispatchKeySet keys, c10::Stack& stack) {
    Signature signature;
    bool is_ours = !vendor_only;
    for (size_t i = stack.size() - arguments_; is_ours && i < stack.size(); ++i) {
      is_ours = Add(signature, stack[i]);
    }
    signature.words.push_back(at::globalContext().deterministicAlgorithms());
    // Python decides what it means. Here it only keeps answers apart.
    const char* invariant = std::getenv("VLLM_BATCH_INVARIANT");
    signature.words.push_back(invariant ? std::atoi(invariant) : 0);
    if (!is_ours || !signature.AddCurrentStream()) return vendor_.callBoxed(op_, keys, &stack);

    const std::optional<Answer> known = answers_.Find(signature.words);
    if (known && known->launch && Launch(*known->launch, signature.tensors, stack)) return;
    if (known && known->otherwise == Answer::kVendor) return vendor_.callBoxed(op_, keys, &stack);

    Question asked{known && !known->launch, signature.tensors.size(), {}};
    const std::unique_ptr<Question, Restore> restore(&asked, {std::exchange(question, &asked)});
    python_->callBoxed(op_, keys, &stack);
    if (asked.answer) answers_.Put(signature.words, *asked.answer);
  }

  // With no results of its own, it returns the argument that it writes to.
  bool Launch(const PackedLaunch& launch, Tensors& tensors, c10::Stack& stack) const {
    const OnDeviceOf guard(*tensors[0]);
    c10::SmallVector<at::Tensor, 4> results;
    for (const auto& [sizes, dtype] : launch.results) {
      results.push_back(Allocate(sizes, dtype, tensors[0]->device()));
    }
    for (const at::Tensor& result : results) tensors.push_back(&result);
    const bool is_queued = launch.Enqueue(tensors);
    tensors.pop_back_n(results.size());
    if (!is_queued) return false;
    if (results.empty()) results.push_back(*tensors[launch.places[0]]);
    stack.erase(stack.end() - arguments_, stack.end());
    if (returns_list_) {
      stack.emplace_back(c10::List<at::Tensor>(at::TensorList(results)));
    } else {
      for (at::Tensor& result : results) stack.emplace_back(std::move(result));
    }
    return true;
  }

  struct Restore {
    Question* before;
    void operator()(Question*) const { question = before; }
  };

  const c10::OperatorHandle op_;
  const size_t arguments_ = op_.schema().arguments().size();
  const bool returns_list_ = op_.schema().returns()[0].type()->kind() == c10::TypeKind::ListType;
  const c10::SafeKernelFunction vendor_;
  std::optional<c10::SafeKernelFunction> python_;
  std::optional<c10::RegistrationHandleRAII> registration_;
  BySignature<Answer> answers_;
};

}  // namespace npu_inductor
