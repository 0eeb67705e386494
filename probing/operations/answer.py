"""Labelling questions by what a model answers, as in H-Neurons (Gao et al., 2025)."""

import unicodedata
from collections.abc import Sequence

import regex

from probing.data.inputs import Conversation, Text, as_conversation
from probing.data.reading import read_table_files, spans_in_tables
from probing.data.sources import dataset_name, find_files
from probing.data.tables.roles import Choices
from probing.data.tables.table import Rows, as_text
from probing.edit.generation import Writer, tokenised_prompts
from probing.edit.judge import ANY_LABEL, Judge
from probing.encoders.hf.chat import after_reasoning
from probing.errors import DimprobeError, blaming
from probing.operations.context import Context
from probing.outcomes.answer import Answered, AnswerOutcome
from probing.schema.answers import MAX_QUESTIONS, AnswerSettings
from probing.schema.probe_request import TextFormat

_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]")


def answer(request: AnswerSettings, context: Context) -> AnswerOutcome:
    located, progress = request.with_inputs(context.locate), context.progress
    with blaming("questions", ("dataset", "file", None)):
        questions, accepted = _questions(located, context)
    asked = [at for at, text in enumerate(questions) if str(text).strip() and (accepted[at] or located.judge)]
    if not 0 < len(asked) <= MAX_QUESTIONS:
        raise DimprobeError(
            f"There are {len(asked):,} questions to ask. Give 1 to {MAX_QUESTIONS:,}.", field="questions"
        )
    judge = None
    if located.judge:
        judge = Judge(located.judge, ANY_LABEL, context.device, context.allow_pickle, progress)

    text_format = TextFormat(template_options=request.template_options)
    encoder = context.open(located.model, precision=request.precision, text_format=text_format).causal()
    is_chat = encoder.has_chat_template() or any(isinstance(each, Conversation) for each in questions)
    encoder = encoder.in_conversation() if is_chat else encoder
    with blaming("questions", ("prompts",)):
        prompts = tokenised_prompts(
            encoder.tokenizer(), [questions[at] for at in asked], request.max_new_tokens
        )
    model = encoder.language_model(progress)
    writer = Writer(model, request.max_new_tokens, request.sampling, request.batch_size, request.seed)
    replies = writer.generate(
        [each for each in prompts for _ in range(request.samples)], lambda _: {}, progress
    )

    if judge:
        labels = judge.likeliest(replies, progress)
    else:
        truths = (accepted[at] for at in asked for _ in range(request.samples))
        labels = [_grade(reply, own, is_chat) for reply, own in zip(replies, truths, strict=True)]
    answers = []
    for place, at in enumerate(asked):
        own = slice(place * request.samples, (place + 1) * request.samples)
        messages = [each.as_given() for each in as_conversation(questions[at]).messages] if is_chat else None
        answers.append(
            Answered(
                row=at + 1,
                question=str(questions[at]),
                messages=messages,
                accepted=accepted[at],
                replies=replies[own],
                labels=labels[own],
            )
        )
    notes = []
    if unasked := len(questions) - len(asked):
        notes.append(f"Rows with no question or no answer, left out: {unasked:,}.")
    if given_away := sum(is_right(each.question, each.accepted) for each in answers):
        notes.append(
            f"Questions that hold their own answer, so that a reply which repeats them is right: {given_away:,}."
        )
    return AnswerOutcome(
        settings=request,
        dataset=context.upload_name(request.questions) or dataset_name(request.questions),
        model=request.model,
        model_revision=encoder.revision,
        answers=answers,
        notes=notes,
    )


def _questions(request: AnswerSettings, context: Context) -> tuple[list[Text], list[list[str]]]:
    """The questions, and each one's accepted answers."""
    location, tables = request.questions, context.tables(request.questions)
    if not request.answer_column:
        texts = context.texts(location, "text", request.text_column, "question").texts()
        return texts, [[] for _ in texts]
    tables = tables or read_table_files(
        find_files(location), Choices(request.text_column, [request.answer_column]), context.progress
    )
    rows = Rows.of(tables)
    heading = rows.find(request.answer_column, "answer_column")
    others = [each for each in rows.headings if each != heading]
    spans = spans_in_tables(
        tables, "text", request.text_column, others[0] if len(others) == 1 else "question"
    )
    listed = (cell if isinstance(cell, list) else as_text(cell).split("|") for cell in rows[heading])
    return spans.as_texts().texts(), [
        [text for each in own if (text := as_text(each).strip())] for own in listed
    ]


def _grade(reply: str, accepted: Sequence[str], is_chat: bool) -> str:
    # A model that is not for chat goes on to make up other questions, so only its first line counts.
    said = after_reasoning(reply) if is_chat else reply.strip().partition("\n")[0]
    return "right" if is_right(said, accepted) else "wrong"


def is_right(reply: str, accepted: Sequence[str]) -> bool:
    """Whether the reply holds an accepted answer as whole words, whatever their case, accents and punctuation."""
    said = _bare(reply)
    return any(
        (each if _UNSPACED.search(each) else f" {each} ") in f" {said} "
        for each in map(_bare, accepted)
        if each
    )


def _bare(text: str) -> str:
    letters = regex.sub(
        r"(?<=[\p{Latin}\p{Greek}\p{Cyrillic}])\p{Mn}+", "", unicodedata.normalize("NFKD", text.casefold())
    )
    # The marks within N'Djamena, D.C. and 1,000 join. A decimal point stays, and any other mark parts two words.
    joined = regex.sub(r"(?<=\b\p{L})[.'’](?=\p{L})|(?<=\d),(?=\d{3}\b)", "", letters)
    return " ".join(regex.sub(r"(?!(?<=\d)\.\d)\p{P}", " ", joined).split())
