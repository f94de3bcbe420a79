"""Which batch cells belong to, judged by their counts. A name proves nothing: many are called "0".

docs/annotation.md gives the method, and how its limits were set.
"""

from jaxscvi.identity.departure import known_log_shares, new_groups, require_named_batches
from jaxscvi.identity.namesakes import likeliest_batches

__all__ = ["known_log_shares", "likeliest_batches", "new_groups", "require_named_batches"]
