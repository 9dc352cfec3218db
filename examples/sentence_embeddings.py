"""Compiles a sentence encoder on `npu` in fp16, checks it, and times it against torch_npu."""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import torch_npu_inductor
from torch_npu_inductor.cli.tables import print_results, progress

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "A matrix product is computed one tile at a time.",
    "The cube unit multiplies small blocks of two matrices.",
    "It rained all week, so the harvest came in late.",
    "Double buffering hides the time that a copy takes.",
]
# The embeddings have length 1 and 384 elements, so a typical one is 0.05.
TOLERANCE = 2e-3


def embed(model: torch.nn.Module, tokens: dict[str, torch.Tensor]) -> torch.Tensor:
    """The mean of each sentence's token vectors, scaled to length 1."""
    with torch.no_grad():
        vectors = model(**tokens).last_hidden_state.cpu().float()
    is_token = tokens["attention_mask"].cpu().unsqueeze(-1)
    return torch.nn.functional.normalize((vectors * is_token).sum(dim=1), dim=-1)


def main() -> int:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokens = dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))
    model = AutoModel.from_pretrained(MODEL).eval()
    expected = embed(model, tokens)

    torch_npu_inductor.enable()
    compiled = torch.compile(model.half().to("npu"), backend="inductor", mode="max-autotune")
    tokens = {name: tensor.to("npu") for name, tensor in tokens.items()}
    with progress(f"Compiling {MODEL} on npu"):
        # The first call compiles, the second captures a graph, and the third replays it.
        runs = torch.stack([embed(compiled, tokens) for _ in range(3)])

    print_results(torch_npu_inductor.report())
    difference = (runs - expected).abs().max().item()
    matches = difference <= TOLERANCE
    print(
        f"The embeddings {'match' if matches else 'DIFFER from'} eager on the CPU: "
        f"the largest difference is {difference:.1e}, and {TOLERANCE:.0e} is allowed."
    )
    with progress("Comparing with torch_npu alone"):
        comparison = torch_npu_inductor.compare(lambda: embed(compiled, tokens))
    print(comparison)
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
