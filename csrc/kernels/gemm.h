// The one built-in kernel. It takes a launch only if all of its parts do, and runs in phases:
//
//   the prologue, on the vector cores -> the products -> the adding of any ranges of k
//   -> the combining of any reductions' partial results
//
// catlass_templates/gemm picks the parts, and tells the same refusals of a problem.
#pragma once

#include "kernels/epilogue.h"
#include "kernels/form_checks.h"
#include "kernels/main_loop.h"
#include "kernels/phases.h"

namespace npu_inductor::gemm {

// A prologue makes operands in `matmul.copies`. It derives from this, and has `Run(matmul)` for the
// vector cores, and `Apply(matmul)`, which puts what they make in the place of the originals.
template <class F>
struct NoPrologue {
  static constexpr bool kExists = false;
  static constexpr bool kHasOwnLaunch = false;
  static constexpr bool kChangesB = false;

  static const char* WhyNot(const Matmul&) { return nullptr; }
  static int64_t WorkspaceBytes(const Matmul&) { return 0; }
  static int64_t Blocks(const Matmul&) { return 0; }
  // The tasks that each cube core takes from the originals meanwhile.
  CATLASS_HOST_DEVICE static int64_t Lead(const Matmul&) { return 0; }
};

// Has a cube core wait for the prologue as late as it can.
template <class Prologue>
struct Gate {
  Matmul& matmul;
  int64_t lead;
  bool is_open = false;

  template <class Tasks>
  struct Gated {
    Tasks tasks;
    Gate& gate;

    CATLASS_DEVICE bool Next(Task& task) {
      const bool more = tasks.Next(task);
      if (more && Prologue::kChangesB && gate.lead-- == 0) gate.Open();
      return more;
    }

    CATLASS_DEVICE void AwaitA() {
      if (!Prologue::kChangesB) gate.Open();
    }
  };

  template <class Tasks>
  CATLASS_DEVICE Gated<Tasks> Of(Tasks tasks) {
    return {tasks, *this};
  }

  CATLASS_DEVICE void Open() {
    if (is_open) return;
    HandOver<Side::kVector, Side::kCube>();
    Prologue::Apply(matmul);
    is_open = true;
  }
};

struct NoGate {
  template <class Tasks>
  CATLASS_DEVICE Tasks Of(Tasks tasks) const {
    return tasks;
  }
};

template <template <class, class> class ScheduleOf, template <class> class PrologueOf, class Loop,
          class Epilogue, class F = typename Loop::Form>
class Gemm : public FormChecks<F, ScheduleOf<F, Epilogue>::kGroupsRows> {
  using Schedule = ScheduleOf<F, Epilogue>;
  using Prologue = PrologueOf<F>;
  using Checks = FormChecks<F, Schedule::kGroupsRows>;

 public:
  static bool TakesShapes(Matmul& matmul) {
    return Schedule::TakesGroups(matmul) && Checks::TakesShapes(matmul) &&
           Loop::TakesShapes(matmul) && (Schedule::FitTiling(matmul), true);
  }

  static const char* WhyNot(const Matmul& matmul) {
    for (const char* reason :
         {Checks::WhyNot(matmul), Schedule::WhyNot(matmul), Prologue::WhyNot(matmul),
          Epilogue::WhyNot(matmul), Loop::WhyNot(matmul, Epilogue::BiasOnCube(matmul).Exists())}) {
      if (reason) return reason;
    }
    return nullptr;
  }

  static int64_t WorkspaceBytes(const Matmul& matmul) {
    const int64_t bytes = CopiesAt(matmul) + Prologue::WorkspaceBytes(matmul);
    if constexpr (kReduces) return RoundUp<512>(bytes) + Epilogue::Adder::PartialBytes(matmul);
    return bytes;
  }

  static aclError Launch(Call call) {
    call.matmul.copies = call.matmul.workspace + CopiesAt(call.matmul);
    return LaunchPhases<kAllPhases>(call);
  }

 private:
  static constexpr bool kReduces = Epilogue::Adder::kReduces;
  enum Phase : uint32_t { kPrologue = 1, kMultiply = 2, kAdd = 4, kCombine = 8 };
  static constexpr uint32_t kAllPhases =
      Prologue::kExists * kPrologue | kMultiply | Schedule::kHasRanges * kAdd | kReduces * kCombine;
  static constexpr uint32_t kTogether = kAllPhases & ~(Prologue::kHasOwnLaunch * kPrologue);

  static int64_t Blocks(const Matmul& matmul, uint32_t phases) {
    return Max(phases & kPrologue ? Prologue::Blocks(matmul) : 0,
               phases != kPrologue ? Schedule::Blocks(matmul) : 0);
  }

  static int64_t CopiesAt(const Matmul& matmul) {
    const int64_t bytes = Schedule::WorkspaceBytes(matmul, Blocks(matmul, kTogether));
    return Prologue::kExists ? RoundUp<512>(bytes) : bytes;
  }

  template <uint32_t kLeft>
  static aclError LaunchPhases(const Call& call) {
    constexpr uint32_t kNow = kHasBatchMode && kLeft == kTogether ? kLeft : kLeft & ~(kLeft - 1);
    const aclError error = Enqueue<Program<kNow>>(call, Blocks(call.matmul, kNow));
    if constexpr (kNow != kLeft) {
      if (error == ACL_SUCCESS) return LaunchPhases<kLeft & ~kNow>(call);
    }
    return error;
  }

  template <uint32_t kPhases>
  struct Program : KernelBase<void> {
    static constexpr Side kAdding = Epilogue::Adder::kSide;
    static constexpr bool kHasBarrier = (kPhases & (kPhases - 1)) != 0;
    static constexpr bool kCrossCoreFlags = kHasBarrier || Epilogue::kUsesRing;
    static constexpr Start kStart = !kHasBarrier ? Start::kAsCoresFreeUp
                                    : kPhases & kPrologue || kAdding == Side::kVector
                                        ? Start::kInBatch
                                        : Start::kCubesInBatch;
    static constexpr bool kKeepsWorkspace = (kAllPhases & ~kPhases & (kPhases - 1)) != 0;
    static constexpr uint32_t kWritesNothing = F::template kBits<Role::kSum> ? 0 : kPrologue;
    static constexpr bool kWritesAllOfOut =
        !Schedule::kGroupsRows && !F::kScatters &&
        (kPhases | kWritesNothing) == (kAllPhases | kWritesNothing);

    CATLASS_DEVICE static void Run(const Matmul& given) {
      std::conditional_t<Prologue::kExists, Matmul, const Matmul&> matmul = given;
      if constexpr ((kPhases & kPrologue) != 0) {
        if constexpr (RunsOn(Side::kVector)) Prologue::Run(matmul);
        if constexpr ((kPhases & kMultiply) != 0) {
          Gate<Prologue> gate{matmul, Prologue::Lead(matmul)};
          if constexpr (RunsOn(Side::kVector)) gate.Open();
          Schedule::Multiply(matmul, gate);
          gate.Open();  // A flag that nobody waits for would be left over for the next kernel.
        }
      } else {
        if constexpr (Prologue::kExists) Prologue::Apply(matmul);
        if constexpr ((kPhases & kMultiply) != 0) Schedule::Multiply(matmul, NoGate());
      }
      if constexpr ((kPhases & kAdd) != 0) {
        if constexpr ((kPhases & kMultiply) != 0) HandOver<Side::kCube, kAdding>();
        if constexpr (RunsOn(kAdding)) Schedule::Add(matmul);
      }
      if constexpr ((kPhases & kCombine) != 0) {
        if constexpr (kPhases != kCombine) HandOver<Side::kVector, Side::kVector>();
        if constexpr (RunsOn(Side::kVector)) Epilogue::Adder::Combine(matmul);
      }
    }
  };
};

}  // namespace npu_inductor::gemm
