"""How a region is computed: which axes are parallel, which passes are made over the others, and in what tiles."""
