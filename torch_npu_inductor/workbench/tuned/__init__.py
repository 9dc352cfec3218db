"""`autotune`: a user's kernel as something that the tuner races."""
