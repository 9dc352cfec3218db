"""The only importer of private torch and torch_npu names."""
