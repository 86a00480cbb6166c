"""What is worked out from a stored run. Needs no torch."""
