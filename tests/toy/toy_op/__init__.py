"""An op from another package, which docs/contributing.md walks through.

It writes each token's keys into a cache, and returns the index of the token's largest key.
"""

from sm12x_plugin.ops import Registration

STORE = Registration("toy_op.spec:StoreSpec", "toy_op.op:StoreOp")
