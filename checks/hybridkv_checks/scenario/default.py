"""The default scenario: the traffic under which engines have been seen to break."""

import random
from dataclasses import dataclass, replace

from hybridkv.client.images import Image, ImageForm
from hybridkv_checks.scenario.records import (
    Conversation,
    Edges,
    Request,
    Round,
    longest_of,
    random_tokens,
)

_MANY_BLOCKS = 33
# NixlConnector takes a turn's state back from D to P only if that spares 64 tokens or more.
LONG_ANSWER = 72
SHORT_ANSWER = 12
_DROPPED = 20
TAIL = 9
_IN_FLIGHT = 4


@dataclass(frozen=True)
class DefaultScenario:
    singles: list[Request]
    """These go alone and in order, so that their references can have the very same steps."""
    rounds: list[Round]
    too_long: list[str]
    """These are the labels of what the context is too short for."""


def default_scenario(edges: Edges, rng: random.Random) -> DefaultScenario:
    writer, limit = Writer(edges, rng), edges.max_model_len
    singles = [*writer.singles(), *writer.adapted(), *writer.placed_images()]
    too_long = [request.label for request in singles if len(request.prompt) >= limit]

    return DefaultScenario(
        [request for request in singles if len(request.prompt) < limit],
        [one for one in writer.rounds().values() if one.conversations],
        list(dict.fromkeys([*too_long, *writer.too_long])),
    )


def again(request: Request) -> Request:
    return replace(request, label=f"{request.label}, again")


class Writer:
    def __init__(self, edges: Edges, rng: random.Random) -> None:
        self._edges, self._rng = edges, rng
        self._block = max(edges.block_sizes)
        self.too_long: dict[str, None] = {}
        """These are the labels of the conversations that the context is too short for."""

    def rounds(self) -> dict[str, Round]:
        """A name that `verify-cache` has too stands for the same kind of traffic."""

        def fitting(conversations: list[Conversation]) -> list[Conversation]:
            return list(filter(self._fits, conversations))

        leaders, joiners = fitting(self.leaders()), fitting(self.joiners())
        return {
            "branches": Round(fitting(self.sharers()), _IN_FLIGHT),
            "generated-answer": Round(fitting(self.turns()), _IN_FLIGHT),
            "joiners": Round([*leaders, *joiners], len(leaders) + _IN_FLIGHT, len(leaders)),
            # vLLM preempts the newest request, and alone this one is that.
            "preemption": Round(fitting([self.preempted()])),
            "adapters": Round(
                fitting([[r, again(r)] for r in self.adapted(first_step=False)]), _IN_FLIGHT
            ),
            "images": Round(fitting(self.shared_images()), _IN_FLIGHT),
            "preempted-image": Round(fitting(self.preempted_image())),
            # These kill some engines, so they come when all else has been checked.
            "unclosed-images": Round(fitting([[one] for one in self.unclosed_images()])),
        }

    def singles(self) -> list[Request]:
        block = self._block
        cases = [(label, self._draw(n)) for n, label in sorted(self._edge_labels().items()) if n]
        # One token past a block's end, a repeat can be a full hit; its extension is a partial one.
        first = self._draw(2 * block + 1)
        extended = first + self._draw(block + block // 2)
        cases += [("a prompt to repeat", first), ("a repeated prompt", first)]
        cases += [("an extended prompt", extended), ("an extended prompt, again", extended)]
        return [Request(label, tokens, first_step=True) for label, tokens in cases]

    def shared_prefixes(self) -> Conversation:
        stem, edge = self._draw(2 * self._block + self._block // 2), 2 * self._block
        branches = [
            Request(f"a shared prefix that ends {side}", stem[: edge + shift] + self._draw(TAIL))
            for shift, side in (
                (0, "at a block's edge"),
                (1, "after a block's edge"),
                (-1, "before a block's edge"),
            )
        ]
        return [Request("a prefix to share", stem), *branches, Request("whole blocks", stem[:edge])]

    def sharers(self) -> list[Conversation]:
        block, shared = self._block, self.shared_prefixes()
        a = self._draw(block + TAIL)
        b = a[:block] + self._draw(block + TAIL)
        left = self._draw(block + TAIL)
        twin = self._draw(block + TAIL)
        return [
            shared,
            [Request("A", a), Request("B, after A", b), Request("A again, after B", a)],
            [Request("one of two alike", twin)],
            [Request("the other of two alike", twin)],
            [
                Request("an aborted request", left, LONG_ANSWER, hangs_up=True),
                Request("the same prompt, after its abort", left + self._draw(TAIL)),
            ],
        ]

    def turns(self) -> list[Conversation]:
        """The first answer crosses a block's end, so the second turn can hit what it left there."""

        def conversation(label: str, dropped: int) -> Conversation:
            first = Request("a first turn", self._short_of(self._block), LONG_ANSWER)
            second = self._draw(_DROPPED + TAIL)
            return [first, Request(label, second, follows=True, dropped=dropped)]

        crossings = [
            [Request(f"an answer that {what} of {window}", self._short_of(end), SHORT_ANSWER)]
            for window in sorted(self._edges.windows)
            for what, end in (
                ("fills a window", window),
                ("moves a block out of a window", window + min(self._edges.block_sizes)),
            )
        ]
        return [
            conversation("a second turn with its history kept", 0),
            conversation("a second turn with its history edited", _DROPPED),
            *crossings,
        ]

    def leaders(self) -> list[Conversation]:
        prompts = self._draw(TAIL), self._short_of(2 * self._block)
        return [[Request("a long answer that others join", p, LONG_ANSWER)] for p in prompts]

    def joiners(self) -> list[Conversation]:
        def joining(length: int) -> Request:
            return Request("joins a busy batch", self._draw(length))

        drafts = [[joining(count + 1)] for count in sorted(self._edges.draft_counts)]
        return [
            [joining(1), joining(2), joining(1)],
            [joining(self._block - 1), joining(self._block + 1)],
            [joining(2 * self._block)],
            *drafts,
        ]

    def preempted(self) -> Conversation:
        prompt = self._short_of(self._block)
        return [Request("a preempted request", prompt, 2 * SHORT_ANSWER, preempt_at=SHORT_ANSWER)]

    def adapted(self, *, first_step: bool = True) -> list[Request]:
        """One prompt goes to the model and to each adapter, and none may get another's state."""
        if not self._edges.adapters:
            return []
        plain = Request("a prompt to adapt", self._draw(2 * self._block + TAIL))
        label = "the same prompt under an adapter"
        adapted = [replace(plain, label=label, adapter=name) for name in self._edges.adapters]
        return [replace(one, first_step=first_step) for one in (plain, *adapted)]

    def placed_images(self) -> list[Request]:
        """Each image is new, so that it is encoded alone, as that of its reference will be."""
        if not (forms := self._edges.images):
            return []
        requests = [
            self._with_image(f"an image that ends {side} a block's edge", forms[0], shift, TAIL)
            for shift, side in ((-1, "before"), (0, "at"), (1, "after"))
        ]
        requests.append(self._with_image("an image that ends the prompt", forms[0], TAIL, 0))
        requests += [self._with_image("a large image", form, TAIL, TAIL) for form in forms[1:]]
        return [replace(one, first_step=True) for one in requests]

    def unclosed_images(self) -> list[Request]:
        if not (form := self._edges.unclosed_image):
            return []
        label = "an image whose own token ends the prompt"
        requests = (self._with_image(label, form, shift, 0) for shift in (1, TAIL))
        return [replace(one, first_step=True) for one in requests]

    def shared_images(self) -> list[Conversation]:
        """vLLM's key of a block must tell images apart, wherever in the block they lie."""
        if not (forms := self._edges.images):
            return []
        conversations = []
        for shift, tail in ((0, TAIL), (TAIL, TAIL), (TAIL, self._block)):
            first = self._with_image("an image to share", forms[0], shift, tail)
            (image,) = first.images
            other = replace(
                first,
                label="another image under the same tokens",
                images=(replace(image, seed=self._image_seed()),),
            )
            conversations.append([first, other, again(first), again(other)])
        if self._edges.most_images > 1:
            # A conversation that gains an image in each turn must hit what it had.
            added = Image(forms[0], len(first.prompt), self._image_seed())
            prompt = [*first.prompt, *added.form.tokens, *self._draw(self._block)]
            conversations[-1].append(Request("one more image", prompt, images=(image, added)))
        return [*conversations]

    def preempted_image(self) -> list[Conversation]:
        requests = [
            self._with_image("a preempted request with an image", form, TAIL, TAIL)
            for form in self._edges.images[:1]
        ]
        return [
            [replace(r, new_tokens=2 * SHORT_ANSWER, preempt_at=SHORT_ANSWER)] for r in requests
        ]

    def _with_image(self, label: str, form: ImageForm, shift: int, tail: int) -> Request:
        """The image's content ends `shift` tokens after the first edge that has room for it."""
        edge = -(-(form.content.stop + 2 - shift) // self._block) * self._block
        image = Image(form, edge + shift - form.content.stop, self._image_seed())
        prompt = [*self._draw(image.start), *form.tokens, *self._draw(tail)]
        return Request(label, prompt, images=(image,))

    def _image_seed(self) -> int:
        return self._rng.getrandbits(48)

    def _edge_labels(self) -> dict[int, str]:
        edges, block = self._edges, self._block
        labels = {1: "one token", 2: "two tokens"}

        def around(length: int, name: str) -> None:
            for shift, side in ((-1, "one below"), (0, "exactly"), (1, "one above")):
                labels.setdefault(length + shift, f"{side} {name}")

        for size in sorted(edges.block_sizes):
            around(size, f"a block of {size}")
        for drafts in sorted(edges.draft_counts):
            # A prefill of this length has the shape of a step that verifies drafts.
            around(drafts + 1, f"a draft count of {drafts} plus one")
        for window in sorted(edges.windows):
            around(window, f"a window of {window}")
            for size in sorted(edges.block_sizes):
                around(window + size, f"a window of {window} plus a block of {size}")
        labels.setdefault(2 * edges.chunk + block // 2 + 1, "several prefill chunks")
        many = min(_MANY_BLOCKS * block + TAIL, edges.max_model_len - SHORT_ANSWER)
        if many > max((n for n in labels if n < edges.max_model_len), default=0):
            labels[many] = "many blocks"
        return labels

    def _fits(self, conversation: Conversation) -> bool:
        if not (fits := max(longest_of(conversation)) <= self._edges.max_model_len):
            self.too_long[conversation[-1].label] = None
        return fits

    def _short_of(self, edge: int) -> list[int]:
        return self._draw(max(edge - 4, 2))

    def _draw(self, length: int) -> list[int]:
        return random_tokens(self._rng, length, self._edges.vocab_size)
