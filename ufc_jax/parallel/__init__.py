"""Device meshes, sharding and coordination between hosts."""
