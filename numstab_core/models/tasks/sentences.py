"""The built-in inputs of a text model. A trace takes the first; a plan searches on half, and verifies on the rest."""

TEXTS = (
    "The quick brown fox jumps over the lazy dog. Floating point numbers have limited precision, "
    "so small rounding errors can accumulate in deep neural networks.",
    "def mean(values):\n    return sum(values) / len(values)\n\nprint(mean([3, 14, 159]))  # prints 58.67",
    '"Are you coming?" she asked. He shook his head, and went on mending the net in the last of the light.',
    "Revenue rose 12% to $4.8 billion in 2019, while costs fell for the third quarter in a row.",
    "To make the dough, stir the yeast into warm water, add flour and salt, and leave it for an hour.",
    "The river rises in the northern hills and reaches the sea after 300 km. Why does it never freeze?",
)
# A source and its target, for a seq2seq model.
PAIRS = (
    (
        "translate English to German: The house is wonderful and the weather is nice today.",
        "Das Haus ist wunderbar und das Wetter ist heute schön.",
    ),
    (
        "summarize: The council met on Tuesday and, after four hours of debate, voted 7 to 2 to rebuild the old "
        "bridge. Work starts in May, and will cost $3.5 million.",
        "The council voted to rebuild the bridge.",
    ),
    ("Answer the question: Why is the sky blue?", "Air scatters blue light more than red light."),
    ("translate English to French: I would like two coffees, please.", "Je voudrais deux cafés, s'il vous plaît."),
    (
        "Review: The plot dragged, the jokes fell flat, and I left early. Is this review positive or negative?",
        "It is negative.",
    ),
    ("A farmer has 17 sheep and sells 9 of them. How many are left?", "17 - 9 = 8, so 8 sheep are left."),
)
