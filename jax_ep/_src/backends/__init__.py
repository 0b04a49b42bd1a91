"""What the primitives lower to. Each backend is a class with the methods of `base.Backend`."""
