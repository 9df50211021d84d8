"""The dense route, for models whose token mixers the paged route cannot express."""
