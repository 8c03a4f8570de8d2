"""Type annotations for the three kinds of array that pass between layers."""

from jaxtyping import Array, Float

Images = Float[Array, "batch height width channels"]
Map = Float[Array, "batch rows columns width"]
Tokens = Float[Array, "batch tokens width"]
