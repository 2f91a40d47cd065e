"""Lowers and compiles for an H100, or for another card, on a machine that has none."""

import jax
from jax.experimental import topologies

_H100 = """
platform_name: "CUDA"
device_description_str: "H100"
runtime_version { major: 12 minor: 9 }
gpu_device_info {
  cuda_compute_capability { major: 9 minor: 0 feature_extension: ACCELERATED_FEATURES }
  driver_version: "12.9.0"
  runtime_version: "12.9.0"
  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  threads_per_warp: 32
  threads_per_block_limit: 1024
  threads_per_core_limit: 2048
  registers_per_block_limit: 65536
  registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647
  block_dim_limit_y: 65535
  block_dim_limit_z: 65535
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  l2_cache_size: 52428800
  memory_bandwidth: 3352000000000
  device_memory_size: 85000000000
}
"""


def lowered_text(function, *shapes):
    """The StableHLO for sm_90a. Lowering finds impossible layouts, bad TMA strides and too much shared memory."""
    return jax.jit(function).trace(*shapes).lower(lowering_platforms=("cuda",)).as_text(debug_info=True)


def compiled(function, *shapes, **options):
    """The program compiled down to cubins. It needs JAX's CUDA plugin and ptxas, but no GPU."""
    return lowered_and_compiled(function, *shapes, **options)[1]


def lowered_and_compiled(function, *shapes, capability=90, **jit_options):
    card = _H100.replace("major: 9 minor: 0", "major: {} minor: {}".format(*divmod(capability, 10)))
    if capability < 90:
        card = card.replace("feature_extension: ACCELERATED_FEATURES", "")
    device = topologies.get_topology_desc(platform="cuda", target_config=card, topology="1x1x1").devices[0]
    sharding = jax.NamedSharding(jax.sharding.Mesh([device], "device"), jax.P())
    placed = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=sharding), shapes)
    with jax.default_device(device):  # the kernels read the architecture from here
        lowered = jax.jit(function, **jit_options).lower(*placed)
        return lowered, lowered.compile()
