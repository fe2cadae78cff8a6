"""Markdown for the chat page's renderer."""

import random

INLINE = [
    "plain & <b>simple</b>",
    "**bold**, *italic*, ***both***, __bold__, _italic_ and ~~gone~~",
    "**bold with *italic* inside** and *italic with **bold** inside*",
    "***a** b* and ***a* b** and *a **b***",
    "snake_case_name, a * b, 5 ~ 6 and a lone ** pair",
    "`code *here*`, `` a ` b `` and **`bold code`**",
    r"\*not italic\* and \_not either\_",
    '[a **link**](https://example.com/a_(b)) and [another](http://example.com/ "title")',
    "[brackets] and [nested [ones]](https://example.com/) and a] stray",
    "**Note:** (*aside*) **L**arge 日本語 **太字** 😀",
]
BLOCKS = [
    "# One\n## Two ##\n###### Six\n#not",
    "Title\n===\nSubtitle\n---",
    "a line\nand the next",
    "***",
    "- a\n- b\n  - c\n    - d\n- e",
    "1. a\n2. b\n   - c\n   - d\n3. e",
    "7) a\n\n   more of a\n\n8) b\nlazily",
    "Steps:\n* a\n*   b\n+ another list",
    "1. Run:\n   ```sh\n   ls -l\n     indented\n\n   done\n   ```\n2. Rest",
    "> quoted\nlazily\n>\n> > deeper\n> - item",
    "```python\ndef f():\n\treturn '**x** <i>'\n\n\n# not a heading\n```",
    "````\n```\ninner\n```\n````",
    "~~~\n```\n~~~",
    "Code:\n\n    indented\n      more\n\nafter",
    "| a | b |\n|:--|--:|\n| `x` | **y** |\n| 1 \\| 2 | |",
    "Before\na | b\n--- | :-:\n1 | 2",
    "a | b\nis no table",
    "one\r\n\r\n- two\r\n- three\r\n",
]
COMMON = [*INLINE, *BLOCKS, "```\nnever closed", "a ` and a * never closed"]


def documents(count):
    generator = random.Random(0)
    for _ in range(count):
        forms = "{}", "- {}", "## {}", "> {}", "1. x\n   - {}", "| h |\n|-|\n| {} |"
        texts = [generator.choice(forms).format(each) for each in generator.sample(INLINE, 3)]
        texts += generator.sample(BLOCKS, 3)
        generator.shuffle(texts)
        yield "\n\n".join(texts)


# Each text, and CommonMark for what it shows.
DIFFERENT = {
    "2*3*4 and x**2 + y**2": r"2\*3\*4 and x\*\*2 + y\*\*2",
    "**注意：**文字": "**注意：** 文字",  # noqa: RUF001
    r"\(a\) \[b\]": r"\\(a\\) \\\[b\\\]",
    "1. a\n  - b": "1. a\n   - b",
    "a<br>b": "a\nb",
    "(see https://example.com/a_(b)).": "(see <https://example.com/a_(b)>).",
    "**https://example.com/**": "**<https://example.com/>**",
    "![alt](https://example.com/a.png)": "[alt](https://example.com/a.png)",
    "[a](/v1/models) [b](//example.com) f[i](x)": r"\[a](/v1/models) \[b](//example.com) f\[i](x)",
    "[a](JavaScript:x) [b](data:text/html,x)": r"\[a](JavaScript:x) \[b](data:text/html,x)",
    "| a |\n|-|\n| 1 |\nAfter": "| a |\n|-|\n| 1 |\n\nAfter",
}
UNFINISHED = {
    "a **bo": "a **bo**",
    "a **bold*": "a **bold**",
    "a **": "a",
    "- a *b `c": "- a *b `c`*",
    "*a\n\nb": "\\*a\n\nb",
    "see [this](https://exa": "see this",
    "text\n-": "text",
    "text\n\n##": "text",
    "```py\ncode\n``": "```py\ncode\n```",
    "| a | b": "| a | b |\n|-|-|",
    "| a | b |\n|--": "| a | b |\n|-|-|",
}
# A start, what is repeated, and an end.
_UNITS = [*"*_`[]>|#-\n\t \\", "*a ", "*a **b ", "[a](", "[a](h", "[a](b ", '[a](b "', "![", "- "]
_UNITS += ["> - ", "- a\n", "> a\nb\n", "1. ", "a|b\n", "`a``", " #", "http://", "http://a)", "a\n"]
HOSTILE = [[start, unit, "x"] for unit in _UNITS for start in ("", "# a")]
HOSTILE += [
    ["*a " * 20_000, "b* ", ""],
    ["[" * 50_000, "](http://a)", ""],
    ["[a](", "()", ""],
    ["```", " ", "`"],
    ["> " * 50 + "a\n", "b\n", ""],
    ["|a" * 10_000 + "\n" + "|-" * 10_000, "\n|", ""],
    ["|a|\n|-|\n", "|a", ""],
    ["".join("`" * length + "a" for length in range(1, 400)), "a", ""],
]
