"""How far a server's log-probabilities are from those of a run in higher precision."""

import statistics

import torch

# A server may be this many times as far from it as the engine is without the plugin.
MOST_ERROR = 1.15
_PROMPT, _SAMPLED = 64, 128


def mean_error(exact_scores, scored_tails):
    return statistics.fmean(
        abs(served - true)
        for exact, tail in zip(exact_scores, scored_tails, strict=True)
        for (_, true), (_, served) in zip(exact[-len(tail) :], tail, strict=True)
    )


class Judge:
    """`exact` gives for texts what a server's `prompt_scores` does."""

    def __init__(self, texts, exact):
        self.texts, self.exact = texts, exact
        # Each server samples texts of its own, whose errors agree only over enough tokens.
        self.sampled = _SAMPLED
        # In a real model, some texts have far more error than others. With this, a sampled text's
        # error counts as a multiple of the error that stock has with that text as a prompt.
        self.is_paired = False

    @classmethod
    def of_transformers(cls, texts, model):
        @torch.inference_mode()
        def scores(text):
            tokens = torch.tensor(text, device=model.device)
            logits = model(input_ids=tokens[None, :-1]).logits[0]
            losses = torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")
            return list(zip(text[1:], (-losses).tolist(), strict=True))

        return cls(texts, lambda texts: list(map(scores, texts)))

    def errors(self, name, server, stock):
        """The mean error of a log-probability: for each of the kernels' ranges of batch sizes."""
        errors = {"prefill": self.error(self.texts, server.prompt_scores(self.texts))}
        prompts, yardsticks = [text[:_PROMPT] for text in self.texts], {}
        # Ranks on one GPU take turns at each all-reduce, so they get only the few, large steps.
        for at_once in (16,) if server.shares_a_gpu else (2, 16):
            groups = (prompts[at : at + at_once] for at in range(0, len(prompts), at_once))
            sampled = [tail for group in groups for tail in server.sample(group, self.sampled)]
            texts = [
                prompt + [token for token, _ in tail]
                for prompt, tail in zip(prompts, sampled, strict=True)
            ]
            kind, exact = f"decode {at_once}", self.exact(texts)
            errors[kind] = mean_error(exact, sampled)
            if self.is_paired:
                tails = [scores[-self.sampled :] for scores in stock.prompt_scores(texts)]
                yardsticks[kind] = mean_error(exact, tails)
        print(f"{name}:", ", ".join(f"{kind} {error:.4f}" for kind, error in errors.items()))
        if yardsticks:
            print("  stock on those texts:", ", ".join(f"{e:.4f}" for e in yardsticks.values()))
        return {kind: error / yardsticks.get(kind, 1) for kind, error in errors.items()}

    def error(self, texts, scored_tails):
        return mean_error(self.exact(texts), scored_tails)

    def ratios_to_stock(self, servers):
        """A function that gives a server's errors as multiples of those of the one named stock."""

        def errors_of(name):
            servers[name].wait_until_ready()
            return self.errors(name, servers[name], servers["stock"])

        stock = errors_of("stock")
        return lambda name: [error / stock[kind] for kind, error in errors_of(name).items()]
