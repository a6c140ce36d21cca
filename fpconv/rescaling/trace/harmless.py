"""Overflow that changes nothing: the cube inside a tanh GELU, or a mask of -1e9."""

from fpconv.rescaling.trace.tape import Node, Step, Uses, View

_PASSING = {"add", "mul", "div", "pow", "_to_copy", "clone", "where", "masked_fill"}
_SATURATING = {"tanh", "sigmoid", "erf"}
_MASKING = {"_softmax", "_safe_softmax", "exp"}
_MASK_RATIO = 1e3  # a mask lies at least this much further below zero than any value above


def harmless(steps: list[Step], uses: Uses) -> set[Node]:
    """The results of elementwise steps that only reach operators which take an infinity well."""
    any_sign: set[Node] = set()
    negative: set[Node] = set()

    def absorbs(user: Step, view: View, nodes: set[Node]) -> bool:
        masks = user.operator in _MASKING or view is user.args.get("attn_mask")
        passes = user.operator in _PASSING and user.results[0].node in nodes
        return user.operator in _SATURATING or passes or (masks and nodes is negative)

    for step in reversed(steps):
        if step.operator in _PASSING and (node := step.results[0].node) in uses:
            for nodes in (any_sign, negative):
                if all(absorbs(user, view, nodes) for user, view in uses[node]):
                    nodes.add(node)
    sizes = ((node, node.magnitudes) for node in negative if node.magnitudes)
    return any_sign | {node for node, size in sizes if size.highest * _MASK_RATIO < size.peak}
