"""A `.pt2` holds one mode of its module. Here dropout and batch norm follow the layer's."""

from dataclasses import replace

from distrt.importers.source import Block, Branch, Graph, Loop, Node, Step, all_steps, keys_in


def in_mode(graph: Graph, training: bool) -> Graph:
    """If the graph was exported in train mode, a layer that was frozen there stays frozen."""
    nodes = [step for step in all_steps(graph.steps) if isinstance(step, Node)]
    was_training = any(node.attributes.get(_switch(node) or "") for node in nodes)
    if training == was_training:
        return graph
    counters = {
        key for key, name in graph.parameters.items() if name.endswith("num_batches_tracked")
    }

    def switched(steps: tuple[Step, ...]) -> tuple[Step, ...]:
        return tuple(switch(step) for step in steps if counters.isdisjoint(keys_in(step.results)))

    def inside(block: Block) -> Block:
        return replace(block, steps=switched(block.steps))

    def switch(step: Step) -> Step:
        if isinstance(step, Branch):
            return replace(step, blocks=(inside(step.blocks[0]), inside(step.blocks[1])))
        if isinstance(step, Loop):
            return replace(step, body=inside(step.body))
        if not isinstance(step, Node):
            return step
        name = _switch(step)
        if name is None or (training and name == "dropout_p"):  # whose rate eval mode has lost
            return step
        return replace(step, attributes={**step.attributes, name: training})

    return replace(graph, steps=switched(graph.steps))


def _switch(node: Node) -> str | None:
    """The attribute that the module's mode decided."""
    if "running_mean" in node.named_operands:
        return "use_input_stats" if node.kind == "instance_norm" else "training"
    return next((name for name in ("train", "dropout_p") if name in node.attributes), None)
