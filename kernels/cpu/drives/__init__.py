"""The compiled `submit` and `reap` functions of each kind of `Drive`."""
