"""One machine, as `topology`, `plan` and `status NODE` read and draw it."""
