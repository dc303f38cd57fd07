from reshard._rendezvous.wire import MalformedError, Message, checked, text_of

MOST_NOTES = 1 << 16
MOST_CHARACTERS = 64 << 20


class ReplyStore:
    """The host's end of the drop box. When it is full, the oldest notes go, as nobody has come for them."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}
        self._characters = 0

    def answer(self, request: Message) -> Message:
        if "post" in request:
            self._put(text_of(request["post"]), text_of(request.get("text")))
            return {}
        keys = [text_of(key) for key in checked(request.get("collect"), list)]
        if len(set(keys)) < len(keys):
            raise MalformedError("a note is asked for twice")
        missing = next((key for key in keys if key not in self._texts), None)
        return {"notes": [self._take(key) for key in keys]} if missing is None else {"missing": missing[:200]}

    def _put(self, key: str, text: str) -> None:
        if key in self._texts:
            self._take(key)
        self._texts[key] = text
        self._characters += len(key) + len(text)
        while len(self._texts) > MOST_NOTES or self._characters > MOST_CHARACTERS:
            self._take(next(iter(self._texts)))

    def _take(self, key: str) -> str:
        text = self._texts.pop(key)
        self._characters -= len(key) + len(text)
        return text
