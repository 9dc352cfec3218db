"""How many of a grouped matmul's rows are in its groups, under vllm-ascend's expert parallelism."""

import sys


def share_of_rows() -> float:
    """For the call that vLLM's model is making now, with an even load. It is 1 for other callers.

    A rank has room for all the rows that could come, and only the group list says how many did.
    """
    ascend = sys.modules.get("vllm_ascend.ascend_forward_context")
    if not (ascend and sys.modules["vllm.forward_context"].is_forward_context_available()):
        return 1
    context = getattr(ascend, "_EXTRA_CTX", None)
    way = getattr(getattr(context, "moe_comm_type", None), "name", None)
    experts = getattr(getattr(context, "moe_comm_method", None), "moe_config", None)
    if experts is None or way not in ("ALLGATHER", "MC2"):
        return 1  # All-to-all sends a rank its own rows alone.
    picked = experts.experts_per_token
    room_for_a_token = picked if way == "ALLGATHER" else min(picked, experts.num_local_experts)
    return float(picked / experts.ep_size / room_for_a_token)
