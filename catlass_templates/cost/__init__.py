"""The cost model. It orders candidates, and measurement decides."""
