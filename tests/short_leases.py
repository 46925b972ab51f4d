"""Pass this to --import, so that a test does not wait 30 seconds for the lease after each kill."""

from ufc_jax.storage import lease

lease.HEARTBEAT_SECONDS, lease.LEASE_TIMEOUT_SECONDS = 0.5, 2.0
