// Stands in torch's dispatcher before an operator's Python kernel and the vendor's. Python answers
// once for each signature, and later calls follow that answer without it.
#pragma once

#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>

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
    if (!is_ours || !signature.AddCurrentStream()) return vendor_.callBoxed(op_, keys, &stack);

    const std::optional<Answer> known = answers_.Find(signature.words);
    if (known && known->launch && Launch(*known->launch, signature.tensors, stack)) return;
    if (known && known->otherwise == Answer::kVendor) return vendor_.callBoxed(op_, keys, &stack);

    Question asked{known && !known->launch, signature.tensors.size(), {}};
    const std::unique_ptr<Question, Restore> restore(&asked, {std::exchange(question, &asked)});
    python_->callBoxed(op_, keys, &stack);
    if (asked.answer) answers_.Put(signature.words, *asked.answer);
  }

  // An output that is not among the arguments comes after them.
  bool Launch(const PackedLaunch& launch, Tensors& tensors, c10::Stack& stack) const {
    const OnDeviceOf guard(*tensors[0]);
    const bool is_new = static_cast<size_t>(launch.places[0]) == tensors.size();
    at::Tensor out = is_new ? Allocate(launch.out_sizes, launch.out_dtype, tensors[0]->device())
                            : *tensors[launch.places[0]];
    tensors.push_back(&out);
    const bool is_queued = launch.Enqueue(tensors);
    tensors.pop_back();
    if (!is_queued) return false;
    stack.erase(stack.end() - arguments_, stack.end());
    if (returns_list_) {
      stack.emplace_back(c10::List<at::Tensor>({std::move(out)}));
    } else {
      stack.emplace_back(std::move(out));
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
