"""Finding a recipe, applying changes to it, and what the shipped ones have in common."""
