"""What an attack sees of a classifier, and the verifier that decides whether it has succeeded."""
