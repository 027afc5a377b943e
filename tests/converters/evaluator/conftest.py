from tests.converters.evaluator.by_hand import cpu_net, net  # noqa: F401
