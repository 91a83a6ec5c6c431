"""The built-in inputs of text models: about 2,000 tokens of prose, code, numbers and several languages."""

from numstab_core.models.inputs.prompt import Example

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
_TRANSLATIONS = (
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
# Each passage, with a question that it answers, if it has one.
_PASSAGES = {
    "The lighthouse on Skerry Point was first lit in 1871. Its keeper climbed 143 steps every evening to trim the "
    "wick, and wrote the weather in a log that now fills eleven volumes. Since 1962 the lamp has run by itself, and "
    "the cottage below is let to birdwatchers from April to September.": "When was the lighthouse first lit?",
    "SELECT c.name, SUM(o.total) AS spent\nFROM customers c\nJOIN orders o ON o.customer_id = c.id\n"
    "WHERE o.placed >= '2024-01-01' AND o.status <> 'refunded'\nGROUP BY c.name\nHAVING SUM(o.total) > 250.00\n"
    "ORDER BY spent DESC LIMIT 20;": "",
    "Der Zug nach Leipzig hatte vierzig Minuten Verspätung, weil ein Baum auf die Gleise gefallen war. Wir tranken "
    "am Bahnsteig Kaffee und überlegten, ob wir den Anschluss noch erreichen würden.": "",
    "A vaccine shows the immune system a harmless piece of a germ. White blood cells learn its shape and make "
    "antibodies that fit it, and some of them stay for years as memory cells. If the real germ arrives later, they "
    "answer within days rather than weeks.": "How does a vaccine protect the body?",
    "I wanted to love this kettle, but the lid broke after nine days and the handle gets too hot to hold. Support "
    "took three weeks to reply!!! Two stars, and only because it does boil water. "
    "Save your money :(": "What broke on the kettle?",
    "Q1 1,204.50 | Q2 1,387.25 | Q3 998.00 | Q4 1,650.75\nTotal 5,240.50 (+7.3% on 4,884.00). Constants: 3.14159265, "
    "2.71828183, 6.022e23, -273.15, 0x7FFF, 1/3 = 0.333333, 2^16 = 65536.": "",
    "Le marché ouvre à sept heures, sauf le lundi. On y trouve du fromage de chèvre, des abricots et du pain encore "
    "tiède, mais il faut arriver tôt, car tout est vendu avant midi.": "",
    "The tenant shall pay the rent on the first day of each month. If payment is more than fourteen (14) days late, "
    "the landlord may charge interest at 4% a year. Neither party may end this agreement without two months' "
    "notice in writing, except as set out in clause 9(b).": "How much notice must a tenant give?",
    "for (let i = 0; i < items.length; i++) {\n  if (!items[i].done && items[i].due < Date.now()) {\n"
    "    console.warn(`Task ${items[i].id} is late`);\n    late.push({ ...items[i], flagged: true });\n  }\n}": "",
    "今天早上下了一场大雨，所以我们把爬山的计划改到了星期六。": "",  # noqa: RUF001
    "Tides are raised mostly by the Moon, whose pull is stronger on the near side of the Earth than on the far side. "
    "The Sun adds a little under half as much. When the two line up, at new and full moon, the range is greatest, "
    "and sailors call that a spring tide.": "What causes the tides?",
    "What a wonderful evening! The cast was superb, the music made my father cry, and even the children sat still for "
    "two hours. We have already booked seats for the next show in Edinburgh.": "Where is the next show?",
    "Mi abuela guardaba las cartas en una caja de galletas. Cuando la abrimos, encontramos también una llave, dos "
    "billetes de tren y la foto de un perro que nadie recordaba.": "",
    "Let n be an odd integer, so that n = 2k + 1. Then n^2 = 4k^2 + 4k + 1 = 4k(k + 1) + 1. One of k and k + 1 is "
    "even, so 8 divides n^2 - 1. For example, 7^2 - 1 = 48 = 8 * 6, and 11^2 - 1 = 120 = 8 * 15.": "",
    "Maria Okafor, the mayor of Port Alder, told reporters on Friday that the harbour would reopen in March. The "
    "storm of 12 November sank six boats, and repairs by Northline Engineering have cost $2.4 million so far. "
    "Fishing crews say that they have lost a whole season.": "How much have the repairs cost?",
    '{"id": 4821, "user": "a.lind@example.org", "tags": ["urgent", "billing"], "amount": -19.99, "retry": false}\n'
    "2025-03-08T14:22:07Z ERROR worker[17] timeout after 30000 ms: GET /api/v2/orders?page=3": "",
    "Вчера выпал первый снег, и дети до темноты строили во дворе крепость.": "",
    "To change a bicycle tube, first release the brake and take off the wheel. Lever one side of the tyre over the "
    "rim, pull out the old tube, and run a finger round the inside to find the thorn. Put in the new tube with a "
    "little air in it, then pump it to 60 psi.": "What pressure should a bicycle tyre have?",
    "hey are u still coming tonight?? we're at sam's, bring snacks lol. also i found ur charger, it was under the "
    "couch the WHOLE time": "Where was the charger?",
    "The bees in a hive keep their young at about 35 degrees all year. In summer they fan the entrance and spread "
    "drops of water over the comb. In winter they crowd into a ball and shiver, taking turns on the cold outside, "
    "and eat some fifteen kilograms of honey.": "How do bees stay warm in winter?",
    "#include <stdio.h>\n\nint main(void) {\n    float sum = 0.0f;\n"
    "    for (int i = 1; i <= 1000; ++i) sum += 1.0f / i;"
    '\n    printf("%.6f\\n", sum);\n    return 0;\n}': "",
    "駅の近くに小さな本屋があります。": "",
    "Snow lay on the pass, and the mules would go no further. Ilse unpacked the tent while her brother looked for "
    "wood. Neither spoke of the letter. Far below, one after another, the lamps of the village came on, and she "
    "counted them until she found their own.": "Who looked for wood?",
    "## Installing\n\n1. Download the archive, and check its SHA-256 sum.\n2. Run `tar -xzf tool-4.2.1.tar.gz && cd "
    "tool-4.2.1`.\n3. Run `./configure --prefix=$HOME/.local && make -j8 install`.\n\n> **Note:** on a 32-bit system, "
    "pass `--disable-simd`. See [the FAQ](faq.md) if the linker cannot find zlib.": "",
    "The patient, aged 67, came in with a dry cough and a fever of 38.6 C that had lasted four days. Her blood "
    "pressure was 142/88, and her oxygen saturation 94%. An X-ray showed a shadow at the base of the left lung. "
    "She was given amoxicillin, 500 mg three times a day, and went home that week.": "Which drug was she given?",
    "United were a goal down at half time, and lost their captain to a red card ten minutes later. Then Tomasz Wren, a "
    "substitute who turned nineteen last week, scored twice in the rain: first with a header, and then from thirty "
    "yards. The win lifts them to fourth, two points behind Castlefield.": "Who scored twice?",
    "A central bank raises interest rates to slow inflation. Loans cost more, so households and firms spend less, and "
    "sellers find it harder to put up their prices. The effect takes a year or two to arrive, which is why a bank "
    "that waits for proof tends to act too late, and then to do too much.": "Why do banks raise interest rates?",
    "Dear Dr. Haddad,\n\nThank you for your letter of 3 June. I am sorry to say that the samples arrived thawed, so we "
    "could not test them. Could you send another set, packed in dry ice?\n\nWith best wishes,\nR. Castellanos": "",
    "no no no no no no no no no no no no no no no no ........ ======== 0000 0000 0000 0000": "",
}
_OTHER_PASSAGES = 4  # for each query, beside the one that answers it

_ANSWERED = [(question, passage) for passage, question in _PASSAGES.items() if question]
PROSE = tuple(map(Example, (*TEXTS, *_PASSAGES)))
SOURCES_AND_TARGETS = (
    *(Example(source, target=target) for source, target in _TRANSLATIONS),
    *(Example(f"summarize: {passage}", target=passage.partition(". ")[0]) for passage in _PASSAGES),
)
QUESTIONS = tuple(Example(question, passage) for question, passage in _ANSWERED)
# For a reranker: each query with the passage that answers it, and then with the next few, which do not.
QUERIES = tuple(
    Example(query, _ANSWERED[(index + step) % len(_ANSWERED)][1])
    for index, (query, _) in enumerate(_ANSWERED)
    for step in range(1 + _OTHER_PASSAGES)
)


def long_text(characters: int) -> str:
    """The texts one after another, from the last to the first, and round again until there are this many characters."""
    once = "".join(f"{example.text}\n\n" for example in reversed(PROSE))
    return (once * (characters // len(once) + 1))[:characters]
