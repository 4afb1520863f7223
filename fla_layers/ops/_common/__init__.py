"""What the op families share: checks, the choice of backend, and where chunks lie."""
