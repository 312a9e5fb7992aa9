"""Finds the secrets that show by their form: parts of URLs, and well-known kinds of token."""

import re
from collections.abc import Callable

HIDDEN = "[hidden]"
Mask = Callable[[str], str]  # from a secret to what stands in its place

_IN_URL = r"[!#-&(-;=?-\[\]-_a-~]"  # printable, and no quote or angle bracket
_USER = re.compile(
    rf"(?<=://)(?:(?:(?![/?]){_IN_URL}){{1,1000}}(?=@)|[\w.%+-]{{0,200}}:(?!\d){_IN_URL}{{1,1000}}(?=@))"
)
_CUT_USER = re.compile(r"(?<=://)[\w.%+-]{0,200}:(?![\d\[{$<])[\w.%+!$*=~^-]{4,1000}(?![\w@])")  # in a shortened text
_NAME = r"[\w.%\[\]-]{1,100}="
_NAMED_QUERY = re.compile(rf"(?<=[\w/])\?(?={_NAME}){_IN_URL}+")
_OTHER_QUERY = re.compile(rf"(?<=[\w/])(?:#(?={_NAME})|[?#](?!{_NAME})(?=[\w-]{{16}})){_IN_URL}+")
_PARAMETER = re.compile(r"(?<=[?#&])([\w.%\[\]-]*=)?([^&#]+)")
_HOOK_PATH = re.compile(
    rf"(://hooks?\.[\w.:-]+/|/(?:hooks|webhooks?|webhookb2)/|/services/(?=T\w+/B\w+/)|/bot(?=\d+:))({_IN_URL}+)"
)
_TOKEN = re.compile(
    r"(?:(?<=[Bb]earer )|(?<=: Basic ))[\w.~+/=-]{8,}"
    r"|(?<=[Ss]ignature=)[\w%+/=-]+|\beyJ[\w-]{8,2000}\.eyJ[\w-]{8,}\.[\w-]+"
    r"|(?<=PRIVATE KEY-----)[A-Za-z0-9+/=\s]{16,}"
    r"|(?<![A-Za-z0-9])(?:hf_[A-Za-z0-9]{16,}|(?:gh[pousr]_|github_pat_|glpat-|sk-|xox[abp]-)[\w-]{16,})"
    r"|\b(?:AKIA|ASIA)[A-Z0-9]{16}\b|\bAIza[\w-]{35}",
    re.ASCII,
)
_SO_FAR = re.compile(r"(?:://[^\s/]*|url: )(?:/\S*)?$")  # what a URL looks like up to some point
_PUNCTUATION = ".,;:)}"
_LONGEST_URL = 2000


def _before_punctuation(text: str, mask: Mask) -> str:
    secret = text.rstrip(_PUNCTUATION)
    return (secret and mask(secret)) + text[len(secret) :]


def hide(text: str, mask: Mask) -> str:
    """A URL loses its user, the values of its query, and a webhook's token."""

    def in_urls(replace: Callable[[re.Match[str]], str]) -> Callable[[re.Match[str]], str]:
        def choose(match: re.Match[str]) -> str:
            end = match.end(1) if match.lastindex else match.start()
            return replace(match) if _SO_FAR.search(match.string, max(0, end - _LONGEST_URL), end) else match[0]

        return choose

    def value(match: re.Match[str]) -> str:
        return (match[1] or "") + _before_punctuation(match[2], mask)

    def values(match: re.Match[str]) -> str:
        return _PARAMETER.sub(value, match[0])

    if "?" in text:  # a shortened name may have lost all that shows it to be a URL
        text = _NAMED_QUERY.sub(values, text)
    if "://" in text or "url: " in text:  # urllib3's errors give the path alone
        for pattern in (_USER, _CUT_USER):
            text = pattern.sub(lambda match: mask(match[0]), text)
        text = _OTHER_QUERY.sub(in_urls(values), text)
        text = _HOOK_PATH.sub(in_urls(value), text)
    return _TOKEN.sub(lambda match: mask(match[0]), text)
