"""How a file gets into `torch.compiler.save_cache_artifacts`."""

from torch.compiler._cache import CacheArtifact, CacheArtifactFactory, CacheArtifactManager

__all__ = ["CacheArtifact", "CacheArtifactFactory", "CacheArtifactManager"]
