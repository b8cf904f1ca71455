"""The best that any router could do: one cache, over prompts, that never forgets."""

from kvhome_loadtest.workloads.prompt import Link, Prompt


class IdealCache:
    def __init__(self) -> None:
        self._prefixes: set[int] = set()

    def serve(self, prompt: Prompt) -> int:
        """Stores a prompt, and returns how many of its tokens were there already."""
        known = self.store(prompt)
        return known.end_tokens if known else 0

    def store(self, prompt: Prompt) -> Link | None:
        """Stores a prompt, and returns the last of its links that was there already."""
        for link in reversed(prompt.links):
            prefix = link.prefix ^ prompt.scope
            if prefix in self._prefixes:
                return link
            self._prefixes.add(prefix)
        return None
