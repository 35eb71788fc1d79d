"""Steps and losses as JAX traces them."""
