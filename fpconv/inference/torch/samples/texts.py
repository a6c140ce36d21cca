"""The built-in texts: requests with their answers. The two sets share no subject."""

TEXTS = (
    (
        (
            "Summarize: The harbour closed on Tuesday after a storm tore two fishing boats from "
            "their moorings. Nobody was hurt, but the council expects repairs to cost $1.4 million "
            "and to last until March.",
            "A storm closed the harbour, and repairs will take until March.",
        ),
        (
            "Translate to German: My sister missed the last train, so she walked home through the "
            "old town and stopped at a café near the river.",
            "Meine Schwester verpasste den letzten Zug und ging durch die Altstadt nach Hause.",
        ),
        (
            "What does this function return for [3, 8, 1]?\n\ndef spread(values):\n"
            "    return max(values) - min(values)\n",
            "It returns 7, because the largest value is 8 and the smallest is 1.",
        ),
    ),
    (
        (
            "Answer the question. Bees tell each other where flowers are by dancing on the comb: "
            "the angle gives the direction, and the length gives the distance. How does a bee show "
            "that food is far away?",
            "It dances for longer when the flowers are further from the hive.",
        ),
        (
            'Is this review positive or negative? "Très déçu! The battery died after 45 minutes, '
            'and support never answered my e-mails. I want my €89 back."',
            "The review is negative, as the customer is asking for a refund.",
        ),
        (
            "Explain this query:\n\nSELECT city, COUNT(*) FROM orders\n"
            "WHERE total > 250 GROUP BY city;\n",
            "For each city, it counts the orders with a total of more than 250.",
        ),
    ),
)

CAPTIONS = (
    "A photograph of green hills under a blue sky, with the sun high above a few white houses",
    "Dark mountains at sunset, orange clouds and lit windows in a village, oil on canvas",
)
