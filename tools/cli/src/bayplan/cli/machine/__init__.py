"""One machine, as `topology`, `devices`, `plan` and `status NODE` read and draw it."""
