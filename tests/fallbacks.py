"""Notices when a fast path falls back, whatever words the user is told it in."""

from gptkiln.device import kernel_checks, runtime
from gptkiln.inference.decoder import Decoder
from gptkiln.training import graphs


def watch_fallbacks(monkeypatch):
    """Returns a list that gets an entry for each fast path that this process wants and then does without."""
    fallbacks = []
    find_problem = kernel_checks.find_problem
    can_compile = runtime.can_compile
    record_and_check = graphs.record_and_check
    make_decoder = Decoder.__init__

    def watched_kernel_check(*args):
        problem = find_problem(*args)
        if problem:
            fallbacks.append(f"kernels: {problem}")
        return problem

    def watched_compiler_check(device):
        works = can_compile(device)
        if not works:
            fallbacks.append("compilation")
        return works

    def watched_graph_check(*args):
        try:
            return record_and_check(*args)
        except Exception as error:
            fallbacks.append(f"graph: {error}")
            raise

    def watched_decoder(self, *args, **kwargs):
        make_decoder(self, *args, **kwargs)
        if not self.uses_cache or (self.fixed_shapes and not self.fast_step):
            fallbacks.append("decoding")

    monkeypatch.setattr(kernel_checks, "find_problem", watched_kernel_check)
    monkeypatch.setattr(runtime, "can_compile", watched_compiler_check)
    monkeypatch.setattr(graphs, "record_and_check", watched_graph_check)
    monkeypatch.setattr(Decoder, "__init__", watched_decoder)
    return fallbacks
