# Written by `make stubs` from the fields of the requests. Edit those instead.
# mypy: ignore-errors

from probing.api import load as load
from probing.errors import DimprobeError as DimprobeError
from probing.operations.inputs import treebank_sentences as treebank_sentences
from probing.probe.estimator import DimensionProbe as DimensionProbe
from probing.probe.estimator import DimensionRegressor as DimensionRegressor
from probing.probe.selection import select_dimensions as select_dimensions
from typing import Any, Literal, Optional, Union
import collections.abc
import os
import probing.operations.activations
import probing.outcomes.ablate
import probing.outcomes.answer
import probing.outcomes.cards
import probing.outcomes.monitor
import probing.outcomes.patch
import probing.outcomes.probe
import probing.outcomes.steer
import probing.outcomes.study
import probing.outcomes.transfer
import typing

__version__: str

def ablate(data: Any, *, model: Any = None, tokenizer: Any = None, allow_pickle: bool = False, quiet: bool = False, dev_file: str | None = None, test_file: str | None = None, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], missing_attributes: Literal['fail', 'skip'] = 'fail', pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0, revision: str | None = None, layers: Union[list[int], Literal['last', 'all']] = 'all', site: str | None = None, sae: str | None = None, start_token: bool = True, chat: bool = False, template_options: dict[str, bool | int | str] = {}, special_tokens: bool = False, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', pooling: Literal['mean', 'first', 'last', 'max'] = 'mean', tokens: Literal['all', 'user', 'assistant', 'template'] = 'all', long_sentences: Literal['window', 'drop'] = 'window', drop_as_mbert: bool = False, vectors_type: Literal['float32', 'float16'] = 'float32', unit: Literal['dimension', 'head'] = 'dimension', dimensions: list[str] = [], from_result: str | None = None, to: Literal['others', 'zero', 'mean'] = 'others', k: int = 10, examples: int | None = None) -> probing.outcomes.ablate.AblateOutcome:
    """Find the neurons that a model relies on for each value of a label, and ablate them.

    Args:
        data: What `run` takes. With `dimensions`, a list of texts will do.
        model: A causal or masked Hugging Face model: its name, its folder, or the model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
        dev_file: The dev split, when the dataset is a single train file.
        test_file: The test split, when the dataset is a single train file.
        text_column: A table's column of texts, words or files, by heading or number. Several are joined. Default: the obvious.
        label_columns: A table's columns of labels, each an attribute. Default: the obvious ones.
        label_type: Whether a table's labels are classes or numbers. Default: numbers only where there are many decimals.
        group_column: Rows that agree in this column stay in one split and one fold.
        split_column: The column that says train, dev or test. Default: one headed 'split'.
        entities: With BIO tags, probe whole entities instead of their words.
        spans: Read a table's start and end as offsets of characters. Turn it off where they are times or the like.
        language: Language code, for the unimorph schema's conventions. Default: from the file names.
        schema: UD's own features, or the paper's UniMorph labels.
        attributes: Attributes to probe, in any letter case. Default: every eligible feature.
        values: The values to ablate for; of a number, high, low or a range. Default: all, or the ten commonest.
        missing_attributes: What to do about a named attribute that the dataset lacks, or that is not eligible.
        pos: Keep only words with these parts of speech.
        min_types: Keep a value of words only if each split has this many distinct forms with it.
        min_examples: The same for texts and spans. At its default, a lower min_types counts instead.
        split_by: Keep the dataset's splits, or deal its words anew so that no lemma, or no form, is in two splits.
        seed: Seed of everything random: splits, controls and resamples.
        revision: Branch, tag or commit of a Hugging Face model.
        layers: Layer numbers, 'last' or 'all'. They are ranked together.
        site: mlp, residual, attention or module:PATH. Default: mlp, or where the dimensions or the SAE are.
        sae: Probe the features of this sparse autoencoder: a folder, an upload's id, ORG/REPO or ORG/REPO:FOLDER.
        start_token: Give a decoder its start token where its tokenizer adds none, as GPT-2's and Pythia's do not.
        chat: Put each text through the model's chat template as the user's turn, followed by the prompt to answer.
        template_options: Options of the chat template, such as enable_thinking.
        special_tokens: Read a special token that a plain text spells out, such as <|im_start|>, as that token. That is implied where most texts begin with one.
        precision: The model's weights and arithmetic. 'auto' is float32 on a CPU, and the checkpoint's own type on a GPU. A lower one is faster, and can change which dimensions are selected.
        device: Where to compute. 'auto' takes a GPU where there is one.
        pooling: How a word's sub-tokens become one vector.
        tokens: Whose messages in a conversation are pooled. 'template' is every sub-token, the template's own too.
        long_sentences: Embed a sentence that is too long for the model in overlapping windows, or leave it out.
        drop_as_mbert: Where long sentences are dropped, also drop those too long for mBERT, as the paper does for every model.
        vectors_type: float16 halves the space that vectors take.
        unit: What is ranked and ablated: single dimensions, or whole attention heads.
        dimensions: Also ablate these, in this order, as L4.mlp.669 or L3N669. The texts then need no labels.
        from_result: Take the probe's dimensions, and their site, from this result. Default: probe the dataset as `run` does.
        to: What a dimension is set to: its mean on the other values, zero, or its mean on all.
        k: How many of each ranking to ablate.
        examples: Held-out examples of the value, and as many of the others. Default: about 1,500 sub-tokens of each."""

def activations(data: Any, *, model: Any = 'google-bert/bert-base-multilingual-cased', dimensions: collections.abc.Sequence[int | str] = (), pooling: Union[Literal['mean', 'first', 'last', 'max'], Literal['none']] = 'mean', tokenizer: Any = None, allow_pickle: bool = False, quiet: bool = False, dev_file: str | None = None, test_file: str | None = None, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], missing_attributes: Literal['fail', 'skip'] = 'fail', pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0, revision: str | None = None, layers: Union[list[int], Literal['last', 'all']] = ..., site: str | None = ..., sae: str | None = None, start_token: bool = True, chat: bool = False, template_options: dict[str, bool | int | str] = {}, special_tokens: bool = False, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', tokens: Literal['all', 'user', 'assistant', 'template'] = 'all', long_sentences: Literal['window', 'drop'] = 'window', drop_as_mbert: bool = False, vectors_type: Literal['float32', 'float16'] = 'float32', preset: Optional[Literal['paper', 'neurons']] = None, labels_from: str | None = None, min_confidence: float = 0.9) -> probing.operations.activations.Activations:
    """The vectors that `run` would probe, with the layers side by side.

    Args:
        data: What `run` takes, or a list of texts.
        dimensions: Keep only these, by number or by name, as L4.mlp.669 or L3N669. Names imply their site and layers.
        pooling: How an example's sub-tokens become one row. 'none' gives a row for each sub-token of each text.
        model: A Hugging Face name or folder, a file of vectors, or a Hugging Face model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
        dev_file: The dev split, when the dataset is a single train file.
        test_file: The test split, when the dataset is a single train file.
        text_column: A table's column of texts, words or files, by heading or number. Several are joined. Default: the obvious.
        label_columns: A table's columns of labels, each an attribute. Default: the obvious ones.
        label_type: Whether a table's labels are classes or numbers. Default: numbers only where there are many decimals.
        group_column: Rows that agree in this column stay in one split and one fold.
        split_column: The column that says train, dev or test. Default: one headed 'split'.
        entities: With BIO tags, probe whole entities instead of their words.
        spans: Read a table's start and end as offsets of characters. Turn it off where they are times or the like.
        language: Language code, for the unimorph schema's conventions. Default: from the file names.
        schema: UD's own features, or the paper's UniMorph labels.
        attributes: Attributes to probe, in any letter case. Default: every eligible feature.
        values: Probe only these values. Default: every eligible one.
        missing_attributes: What to do about a named attribute that the dataset lacks, or that is not eligible.
        pos: Keep only words with these parts of speech.
        min_types: Keep a value of words only if each split has this many distinct forms with it.
        min_examples: The same for texts and spans. At its default, a lower min_types counts instead.
        split_by: Keep the dataset's splits, or deal its words anew so that no lemma, or no form, is in two splits.
        seed: Seed of everything random: splits, controls and resamples.
        revision: Branch, tag or commit of a Hugging Face model.
        layers: Layer numbers, 'last' or 'all'. Layer 0 is the embeddings, and layer n is block n. A probe that names no layer, site or SAE searches all MLP neurons.
        site: Where in a layer to look: residual, mlp (its neurons), experts (theirs), attention (the heads' outputs) or module:PATH, with * for each block's number. With a layer alone it is residual, and with an SAE, its own.
        sae: Probe the features of this sparse autoencoder: a folder, an upload's id, ORG/REPO or ORG/REPO:FOLDER.
        start_token: Give a decoder its start token where its tokenizer adds none, as GPT-2's and Pythia's do not.
        chat: Put each text through the model's chat template as the user's turn, followed by the prompt to answer.
        template_options: Options of the chat template, such as enable_thinking.
        special_tokens: Read a special token that a plain text spells out, such as <|im_start|>, as that token. That is implied where most texts begin with one.
        precision: The model's weights and arithmetic. 'auto' is float32 on a CPU, and the checkpoint's own type on a GPU. A lower one is faster, and can change which dimensions are selected.
        device: Where to compute. 'auto' takes a GPU where there is one.
        tokens: Whose messages in a conversation are pooled. 'template' is every sub-token, the template's own too.
        long_sentences: Embed a sentence that is too long for the model in overlapping windows, or leave it out.
        drop_as_mbert: Where long sentences are dropped, also drop those too long for mBERT, as the paper does for every model.
        vectors_type: float16 halves the space that vectors take.
        preset: 'neurons' selects 20 from all the model's MLP neurons, with both baselines and cards. It is the default unless a layer, a site or an SAE is named. 'paper' is the original method. An explicit option beats either.
        labels_from: Take the labels from this trained tagger instead of the dataset.
        min_confidence: With labels from a tagger, use only labels at least this probable."""

def answer(questions: Any, *, model: Any, tokenizer: Any = None, allow_pickle: bool = False, quiet: bool = False, text_column: str | None = None, answer_column: str | None = None, judge: str | None = None, samples: int = 3, temperature: float | None = None, max_new_tokens: int = 24, template_options: dict[str, bool | int | str] = {}, batch_size: int = 64, seed: int = 0, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto') -> probing.outcomes.answer.AnswerOutcome:
    """Put questions to a model, and label each by its answer. `to_dataframe()` is then a table for `run`.

    Args:
        questions: A file, or a table in memory.
        model: A causal Hugging Face model: its name, its folder, or the model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
        text_column: The column of questions. Default: the obvious one.
        answer_column: The column of accepted answers: one, a list, or several parted by |. The labels are then right and wrong.
        judge: Instead, a Hugging Face text classifier, whose label for the reply is the question's.
        samples: Replies to each question. One whose replies get different labels is left out.
        temperature: 0 is greedy. Default: 0 for one sample, and 0.5 for several.
        max_new_tokens: The longest that a reply may be.
        template_options: Options of the chat template, such as enable_thinking.
        batch_size: Replies made at once.
        seed: Seed of sampling.
        precision: The model's weights and arithmetic.
        device: Where to compute. 'auto' takes a GPU where there is one."""

def cards(dimensions: str | collections.abc.Sequence[str], *, model: Any, card_corpus: Any = None, tokenizer: Any = None, allow_pickle: bool = False, quiet: bool = False, sae: str | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto') -> probing.outcomes.cards.CardsOutcome:
    """What any dimensions of a model respond to, and the vocabulary that they promote. No probe or label is needed.

    Args:
        dimensions: Their names, as L4.mlp.669 or, with layers counted from 0, L3N669.
        model: A Hugging Face name or folder, or a Hugging Face model in memory.
        card_corpus: A file, a table in memory, or a list. Default: a few assorted texts.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
        sae: Without a result, the sparse autoencoder whose features are named.
        device: Where to compute. 'auto' takes a GPU where there is one."""

def monitor(result: Any, texts: Any, *, quiet: bool = False, attribute: str | None = None, layer: int | None = None, value: str = None, calibration: str = None, false_positive_rate: float = 0.01, dataset: str | None = None, model: str | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto', text_column: str | list[str] | None = None) -> probing.outcomes.monitor.MonitorOutcome:
    """Flag the texts in which a probe's value occurs anywhere, at a set rate of false alarms.

    Args:
        result: A probe's outcome, or the folder of its files.
        texts: A file, a table in memory, or a list of texts or of conversations. So is `calibration`.
        quiet: Show no progress bar.
        attribute: Which attribute, if the probe has several.
        layer: Which layer, if the probe has several.
        value: The value to watch for. For a numeric label, 'high' or 'low'.
        calibration: Ordinary texts, as long as those to be watched, on which to set the threshold.
        false_positive_rate: The share of ordinary texts that may be flagged.
        dataset: Where the probed dataset is now. Default: as its request names it.
        model: Where the probed model is now. Default: as the result names it.
        device: Where to compute. 'auto' takes a GPU where there is one.
        text_column: A table's column of texts. Default: the obvious one."""

def patch(pairs: Any, *, model: Any, tokenizer: Any = None, allow_pickle: bool = False, quiet: bool = False, revision: str | None = None, layers: Union[list[int], Literal['last', 'all']] = 'last', site: str | None = None, sae: str | None = None, start_token: bool = True, chat: bool = False, template_options: dict[str, bool | int | str] = {}, special_tokens: bool = False, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', test_file: str | None = None, prefix_column: str | None = None, other_prefix_column: str | None = None, answer_column: str | None = None, other_answer_column: str | None = None, answer_ids: bool = False, label_column: str | None = None, add_space: bool = True, joint: bool = False, unit: Literal['dimension', 'head'] = 'dimension', position: Optional[Literal['last', 'differing', 'all']] = None, k: int = 50, from_result: str | None = None, attribute: str | None = None, bootstrap: int = 1000, seed: int = 0) -> probing.outcomes.patch.PatchOutcome:
    """Patch a language model's dimensions on minimal pairs, and see whether its answers follow.

    Args:
        pairs: A file or a folder of minimal pairs, or a table in memory.
        model: A causal or masked Hugging Face model: its name, its folder, or the model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
        revision: Branch, tag or commit of a Hugging Face model.
        layers: Layer numbers, 'last' or 'all'. Layer 0 is the embeddings, and layer n is block n. A probe that names no layer, site or SAE searches all MLP neurons.
        site: Where in a layer to look: residual, mlp (its neurons), experts (theirs), attention (the heads' outputs) or module:PATH, with * for each block's number. With a layer alone it is residual, and with an SAE, its own.
        sae: Probe the features of this sparse autoencoder: a folder, an upload's id, ORG/REPO or ORG/REPO:FOLDER.
        start_token: Give a decoder its start token where its tokenizer adds none, as GPT-2's and Pythia's do not.
        chat: Put each text through the model's chat template as the user's turn, followed by the prompt to answer.
        template_options: Options of the chat template, such as enable_thinking.
        special_tokens: Read a special token that a plain text spells out, such as <|im_start|>, as that token. That is implied where most texts begin with one.
        precision: The model's weights and arithmetic. 'auto' is float32 on a CPU, and the checkpoint's own type on a GPU. A lower one is faster, and can change which dimensions are selected.
        device: Where to compute. 'auto' takes a GPU where there is one.
        test_file: The test pairs, when `pairs` is the file of training pairs.
        prefix_column: The heading of the prefixes. Default: 'prefix', 'clean' or another that is common.
        other_prefix_column: The heading of the other prefixes. Default: 'other_prefix', 'corrupted' or another that is common.
        answer_column: The heading of the answers that the prefixes call for. A cell may list several.
        other_answer_column: The heading of the answers that they are compared with.
        answer_ids: The answers are token ids. A heading that ends in _id or _idx says so too.
        label_column: The class of each pair's first prefix, for the probe. Default: 'label' or 'case', or else from the answers.
        add_space: An answer is a new word. Turn this off to join it to its prefix as both are written.
        joint: Rank and patch the dimensions of all the requested layers together, which by default is then every layer.
        unit: What is ranked and patched: single dimensions, or whole attention heads.
        position: The sub-tokens to patch: the last before the answer (a masked model's mask), those that differ, or all. Default: last, and all for two sentences or for layers that are patched together.
        k: How many units of each ranking to patch.
        from_result: Take the probe's ranking from this result, a job's id or a folder. Default: fit a probe on the pairs.
        attribute: Which attribute of that result, if it has several.
        bootstrap: Resamples of the test pairs behind each 95% interval. 0 for no intervals.
        seed: Seed of the split, the random ranking and the resamples."""

def run(data: Any, *, model: Any = 'google-bert/bert-base-multilingual-cased', tokenizer: Any = None, allow_pickle: bool = False, quiet: bool = False, dev_file: str | None = None, test_file: str | None = None, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], missing_attributes: Literal['fail', 'skip'] = 'fail', pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0, revision: str | None = None, layers: Union[list[int], Literal['last', 'all']] = ..., site: str | None = ..., sae: str | None = None, start_token: bool = True, chat: bool = False, template_options: dict[str, bool | int | str] = {}, special_tokens: bool = False, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', pooling: Literal['mean', 'first', 'last', 'max'] = 'mean', tokens: Literal['all', 'user', 'assistant', 'template'] = 'all', long_sentences: Literal['window', 'drop'] = 'window', drop_as_mbert: bool = False, vectors_type: Literal['float32', 'float16'] = 'float32', preset: Optional[Literal['paper', 'neurons']] = None, joint: bool = ..., labels_from: str | None = None, min_confidence: float = 0.9, train_share: float = 1.0, k: int = ..., estimator: Literal['blend', 'map', 'mle'] = 'blend', diagonal: bool = False, imitate: bool = ..., prior_strength: float | None = None, prior_dof: float | None = None, criterion: Literal['likelihood', 'mi', 'accuracy'] = 'likelihood', engine: Literal['auto', 'numba', 'torch', 'triton'] = 'auto', bootstrap: int = 1000, lower_bounds: bool = False, folds: Union[int, Literal['auto'], NoneType] = ..., baselines: list[typing.Literal['dense', 'text']] = ..., stability: int = 0, dev_score: bool = False, controls: list[typing.Literal['random_labels', 'untrained']] = [], rankings: list[typing.Literal['random', 'probeless', 'linear', 'rotation', 'one_vs_rest']] = [], given_dimensions: list[int | str] = [], plot_pairs: list[tuple[int | str, int | str]] = [], cards: bool = ..., card_corpus: str | None = None) -> probing.outcomes.probe.ProbeOutcome:
    """Find the dimensions of a model that encode a dataset's labels.

    With no layer, site or SAE named, it selects 20 from all the MLP neurons, as `preset="neurons"` does.

    Args:
        data: A path or a name, a DataFrame, a Hugging Face dataset, or a mapping from splits to those.
        model: A Hugging Face name or folder, a file of vectors, or a Hugging Face model in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
        dev_file: The dev split, when the dataset is a single train file.
        test_file: The test split, when the dataset is a single train file.
        text_column: A table's column of texts, words or files, by heading or number. Several are joined. Default: the obvious.
        label_columns: A table's columns of labels, each an attribute. Default: the obvious ones.
        label_type: Whether a table's labels are classes or numbers. Default: numbers only where there are many decimals.
        group_column: Rows that agree in this column stay in one split and one fold.
        split_column: The column that says train, dev or test. Default: one headed 'split'.
        entities: With BIO tags, probe whole entities instead of their words.
        spans: Read a table's start and end as offsets of characters. Turn it off where they are times or the like.
        language: Language code, for the unimorph schema's conventions. Default: from the file names.
        schema: UD's own features, or the paper's UniMorph labels.
        attributes: Attributes to probe, in any letter case. Default: every eligible feature.
        values: Probe only these values. Default: every eligible one.
        missing_attributes: What to do about a named attribute that the dataset lacks, or that is not eligible.
        pos: Keep only words with these parts of speech.
        min_types: Keep a value of words only if each split has this many distinct forms with it.
        min_examples: The same for texts and spans. At its default, a lower min_types counts instead.
        split_by: Keep the dataset's splits, or deal its words anew so that no lemma, or no form, is in two splits.
        seed: Seed of everything random: splits, controls and resamples.
        revision: Branch, tag or commit of a Hugging Face model.
        layers: Layer numbers, 'last' or 'all'. Layer 0 is the embeddings, and layer n is block n. A probe that names no layer, site or SAE searches all MLP neurons.
        site: Where in a layer to look: residual, mlp (its neurons), experts (theirs), attention (the heads' outputs) or module:PATH, with * for each block's number. With a layer alone it is residual, and with an SAE, its own.
        sae: Probe the features of this sparse autoencoder: a folder, an upload's id, ORG/REPO or ORG/REPO:FOLDER.
        start_token: Give a decoder its start token where its tokenizer adds none, as GPT-2's and Pythia's do not.
        chat: Put each text through the model's chat template as the user's turn, followed by the prompt to answer.
        template_options: Options of the chat template, such as enable_thinking.
        special_tokens: Read a special token that a plain text spells out, such as <|im_start|>, as that token. That is implied where most texts begin with one.
        precision: The model's weights and arithmetic. 'auto' is float32 on a CPU, and the checkpoint's own type on a GPU. A lower one is faster, and can change which dimensions are selected.
        device: Where to compute. 'auto' takes a GPU where there is one.
        pooling: How a word's sub-tokens become one vector.
        tokens: Whose messages in a conversation are pooled. 'template' is every sub-token, the template's own too.
        long_sentences: Embed a sentence that is too long for the model in overlapping windows, or leave it out.
        drop_as_mbert: Where long sentences are dropped, also drop those too long for mBERT, as the paper does for every model.
        vectors_type: float16 halves the space that vectors take.
        preset: 'neurons' selects 20 from all the model's MLP neurons, with both baselines and cards. It is the default unless a layer, a site or an SAE is named. 'paper' is the original method. An explicit option beats either.
        joint: Select from all the requested layers together, which by default is then every layer.
        labels_from: Take the labels from this trained tagger instead of the dataset.
        min_confidence: With labels from a tagger, use only labels at least this probable.
        train_share: Learn from this share of the train and dev sentences, drawn with the seed. Test stays whole.
        k: How many dimensions to select.
        estimator: How each value's distribution is estimated.
        diagonal: Ignore covariance between dimensions.
        imitate: Where labels are noisy, let blend select against a dense probe's outputs instead.
        prior_strength: m, the weight in examples of the covariance that the values share. Only for blend.
        prior_dof: ν₀, the degrees of freedom of the map estimator's prior. Default: the width plus 2.
        criterion: The held-out score that selection maximises.
        engine: Which implementation scores the candidates. All give the same result.
        bootstrap: Resamples of the test sentences behind each curve's 95% interval. 0 for no intervals.
        lower_bounds: Lead with the paper's LBNMI and LBA, the running maxima of NMI and accuracy.
        folds: Score every example, selecting again without each of this many folds. 'auto' takes 5 where dimprobe would draw a test split of under 200 examples.
        baselines: Also score a linear probe on the whole vector, or with no model on spelling, pixels or spectra.
        stability: Select again on this many resamples, and count how often each dimension comes back.
        dev_score: Also score on dev a probe fitted on train alone. With several layers that is always done, to choose one.
        controls: Also probe a fixed random label per word type, or an untrained model of the same shape.
        rankings: Rival rankings of the dimensions, each scored by this probe and by a logistic regression.
        given_dimensions: A ranking of your own, by number or by name (L9.mlp.642), scored like the rivals.
        plot_pairs: Further pairs of dimensions to plot, by number or by name.
        cards: Show what each of the first 20 dimensions responds to, and the vocabulary that it promotes.
        card_corpus: Also show on the cards what each does on this text: CoNLL-U, a table, or one text on each line."""

def steer(result: Any, prompts: Any, *, quiet: bool = False, attribute: str | None = None, layer: int | None = None, toward: str | None = None, erase: bool = False, text_column: str | None = None, chat: bool = False, strengths: list[float] = [], controls: list[typing.Literal['selected', 'random', 'dense']] = ['selected', 'random', 'dense'], instruction: str | None = None, max_new_tokens: int = 30, samples: int = 1, temperature: float | None = None, judge: str | None = None, judge_label: str | None = None, loss_text: str | None = None, dense_layer: int | None = None, dataset: str | None = None, model: str | None = None, batch_size: int = 64, seed: int = 0, device: Literal['auto', 'cpu', 'cuda'] = 'auto') -> probing.outcomes.steer.SteerOutcome:
    """Steer a probe's model toward a value by the neurons with most effect, beside controls.

    Args:
        result: A probe's outcome, or the folder of its files.
        prompts: A file, a table in memory, or a list of texts or of conversations.
        quiet: Show no progress bar.
        attribute: Which attribute, if the probe has several.
        layer: Which layer, if the probe has several.
        toward: The value to move toward. For a numeric label, a number, 'high' or 'low'.
        erase: Instead, take the label out: set neurons to their lowest value's mean, and other dimensions to their mean.
        text_column: A table's column of prompts. Default: the obvious one.
        chat: Make each prompt the user's turn. That is implied if the prompts or the probe's texts are conversations.
        strengths: Multiples of the gap between the value's mean and the others'. Default: for each method, those that raise the loss by 0.05 and 0.2 nats; to erase, 1.
        controls: What else to steer by: the probe's dimensions, random ones, and the dense difference of means.
        instruction: For a chat model, also try just putting this before each prompt.
        max_new_tokens: The longest that a generation may be.
        samples: Generations for each prompt.
        temperature: 0 is greedy. Default: 0 for one sample, and 1 for several.
        judge: A Hugging Face text classifier that scores what was written.
        judge_label: The judge's label to count. Default: the one called like the value.
        loss_text: Texts on which to measure the rise in loss. Default: some of the probe's test split.
        dense_layer: The residual layer of the dense mean difference. Default: the one that steers best.
        dataset: Where the probed dataset is now. Default: as its request names it.
        model: Where the probed model is now. Default: as the result names it.
        batch_size: Generations made at once.
        seed: Seed of sampling and of the random dimensions.
        device: Where to compute. 'auto' takes a GPU where there is one."""

def study(source: str | os.PathLike[str] | None = None, *, datasets: Any = None, model: Any = None, tokenizer: Any = None, allow_pickle: bool = False, quiet: bool = False, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0, revision: str | None = None, layers: Union[list[int], Literal['last', 'all']] = ..., site: str | None = ..., sae: str | None = None, start_token: bool = True, chat: bool = False, template_options: dict[str, bool | int | str] = {}, special_tokens: bool = False, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', pooling: Literal['mean', 'first', 'last', 'max'] = 'mean', tokens: Literal['all', 'user', 'assistant', 'template'] = 'all', long_sentences: Literal['window', 'drop'] = 'window', drop_as_mbert: bool = False, vectors_type: Literal['float32', 'float16'] = 'float32', preset: Optional[Literal['paper', 'neurons']] = None, joint: bool = ..., labels_from: str | None = None, min_confidence: float = 0.9, train_share: float = 1.0, k: int = ..., estimator: Literal['blend', 'map', 'mle'] = 'blend', diagonal: bool = False, imitate: bool = ..., prior_strength: float | None = None, prior_dof: float | None = None, criterion: Literal['likelihood', 'mi', 'accuracy'] = 'likelihood', engine: Literal['auto', 'numba', 'torch', 'triton'] = 'auto', bootstrap: int = 1000, lower_bounds: bool = False, folds: Union[int, Literal['auto'], NoneType] = ..., baselines: list[typing.Literal['dense', 'text']] = ..., stability: int = 0, dev_score: bool = False, controls: list[typing.Literal['random_labels', 'untrained']] = [], rankings: list[typing.Literal['random', 'probeless', 'linear', 'rotation', 'one_vs_rest']] = [], given_dimensions: list[int | str] = [], plot_pairs: list[tuple[int | str, int | str]] = [], cards: bool = ..., card_corpus: str | None = None, name: str = 'study', models: list[str | dict[str, typing.Any]] = [ModelEntry(model='google-bert/bert-base-multilingual-cased', name=None, revision=None, layers=None, pooling=None, site=None, sae=None, joint=None, step=None, steps=None)], estimators: list[typing.Literal['blend', 'map', 'mle']] = [], seeds: list[int] = [], share_values: bool = True, transfer: bool = False, ud_folder: str | None = None) -> probing.outcomes.study.StudyOutcome:
    """Probe many datasets with many models, and compare them.

    Args:
        source: A TOML file or a named study, whose fields those given here beat.
        datasets: A list of datasets, or a mapping from names to data, which may then be in memory.
        model: Stands for `models` of one, and may be in memory.
        tokenizer: The tokenizer or processor of a model in memory.
        allow_pickle: Load pickled weights, which can run any code, if a model has no others.
        quiet: Show no progress bar.
        text_column: A table's column of texts, words or files, by heading or number. Several are joined. Default: the obvious.
        label_columns: A table's columns of labels, each an attribute. Default: the obvious ones.
        label_type: Whether a table's labels are classes or numbers. Default: numbers only where there are many decimals.
        group_column: Rows that agree in this column stay in one split and one fold.
        split_column: The column that says train, dev or test. Default: one headed 'split'.
        entities: With BIO tags, probe whole entities instead of their words.
        spans: Read a table's start and end as offsets of characters. Turn it off where they are times or the like.
        language: Language code, for the unimorph schema's conventions. Default: from the file names.
        schema: UD's own features, or the paper's UniMorph labels.
        attributes: Attributes to probe, in any letter case. Default: every eligible feature.
        values: Probe only these values. Default: every eligible one.
        pos: Keep only words with these parts of speech.
        min_types: Keep a value of words only if each split has this many distinct forms with it.
        min_examples: The same for texts and spans. At its default, a lower min_types counts instead.
        split_by: Keep the dataset's splits, or deal its words anew so that no lemma, or no form, is in two splits.
        seed: Seed of everything random: splits, controls and resamples.
        revision: Branch, tag or commit of a Hugging Face model.
        layers: Layer numbers, 'last' or 'all'. Layer 0 is the embeddings, and layer n is block n. A probe that names no layer, site or SAE searches all MLP neurons.
        site: Where in a layer to look: residual, mlp (its neurons), experts (theirs), attention (the heads' outputs) or module:PATH, with * for each block's number. With a layer alone it is residual, and with an SAE, its own.
        sae: Probe the features of this sparse autoencoder: a folder, an upload's id, ORG/REPO or ORG/REPO:FOLDER.
        start_token: Give a decoder its start token where its tokenizer adds none, as GPT-2's and Pythia's do not.
        chat: Put each text through the model's chat template as the user's turn, followed by the prompt to answer.
        template_options: Options of the chat template, such as enable_thinking.
        special_tokens: Read a special token that a plain text spells out, such as <|im_start|>, as that token. That is implied where most texts begin with one.
        precision: The model's weights and arithmetic. 'auto' is float32 on a CPU, and the checkpoint's own type on a GPU. A lower one is faster, and can change which dimensions are selected.
        device: Where to compute. 'auto' takes a GPU where there is one.
        pooling: How a word's sub-tokens become one vector.
        tokens: Whose messages in a conversation are pooled. 'template' is every sub-token, the template's own too.
        long_sentences: Embed a sentence that is too long for the model in overlapping windows, or leave it out.
        drop_as_mbert: Where long sentences are dropped, also drop those too long for mBERT, as the paper does for every model.
        vectors_type: float16 halves the space that vectors take.
        preset: 'neurons' selects 20 from all the model's MLP neurons, with both baselines and cards. It is the default unless a layer, a site or an SAE is named. 'paper' is the original method. An explicit option beats either.
        joint: Select from all the requested layers together, which by default is then every layer.
        labels_from: Take the labels from this trained tagger instead of the dataset.
        min_confidence: With labels from a tagger, use only labels at least this probable.
        train_share: Learn from this share of the train and dev sentences, drawn with the seed. Test stays whole.
        k: How many dimensions to select.
        estimator: How each value's distribution is estimated.
        diagonal: Ignore covariance between dimensions.
        imitate: Where labels are noisy, let blend select against a dense probe's outputs instead.
        prior_strength: m, the weight in examples of the covariance that the values share. Only for blend.
        prior_dof: ν₀, the degrees of freedom of the map estimator's prior. Default: the width plus 2.
        criterion: The held-out score that selection maximises.
        engine: Which implementation scores the candidates. All give the same result.
        bootstrap: Resamples of the test sentences behind each curve's 95% interval. 0 for no intervals.
        lower_bounds: Lead with the paper's LBNMI and LBA, the running maxima of NMI and accuracy.
        folds: Score every example, selecting again without each of this many folds. 'auto' takes 5 where dimprobe would draw a test split of under 200 examples.
        baselines: Also score a linear probe on the whole vector, or with no model on spelling, pixels or spectra.
        stability: Select again on this many resamples, and count how often each dimension comes back.
        dev_score: Also score on dev a probe fitted on train alone. With several layers that is always done, to choose one.
        controls: Also probe a fixed random label per word type, or an untrained model of the same shape.
        rankings: Rival rankings of the dimensions, each scored by this probe and by a logistic regression.
        given_dimensions: A ranking of your own, by number or by name (L9.mlp.642), scored like the rivals.
        plot_pairs: Further pairs of dimensions to plot, by number or by name.
        cards: Show what each of the first 20 dimensions responds to, and the vocabulary that it promotes.
        card_corpus: Also show on the cards what each does on this text: CoNLL-U, a table, or one text on each line.
        name: The title of the report and of the MLflow run.
        models: Each as a probe's model is given, or as a table with `model` and its own options.
        estimators: Probe with each of these in turn, in place of `estimator`.
        seeds: Repeat every probe with each of these, in place of `seed`. On a dataset's own splits, each learns from its own 80% of train and dev.
        share_values: Probe only the values that are eligible in every dataset and with every seed. The paper preset turns it off.
        transfer: Score each dataset's dimensions on every other dataset.
        ud_folder: Look for UD names in this folder instead of downloading them, and skip those that it lacks."""

def transfer(result: Any, data: Any, *, quiet: bool = False, dev_file: str | None = None, test_file: str | None = None, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], missing_attributes: Literal['fail', 'skip'] = 'fail', pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0, model: str | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto') -> probing.outcomes.transfer.TransferOutcome:
    """Score a probe, unchanged, on a second labelled dataset, beside both baselines.

    Args:
        result: A probe's outcome, or the folder of its files.
        data: The second dataset, given as it is to `run`.
        quiet: Show no progress bar.
        dev_file: The dev split, when the dataset is a single train file.
        test_file: The test split, when the dataset is a single train file.
        text_column: A table's column of texts, words or files, by heading or number. Several are joined. Default: the obvious.
        label_columns: A table's columns of labels, each an attribute. Default: the obvious ones.
        label_type: Whether a table's labels are classes or numbers. Default: numbers only where there are many decimals.
        group_column: Rows that agree in this column stay in one split and one fold.
        split_column: The column that says train, dev or test. Default: one headed 'split'.
        entities: With BIO tags, probe whole entities instead of their words.
        spans: Read a table's start and end as offsets of characters. Turn it off where they are times or the like.
        language: Language code, for the unimorph schema's conventions. Default: from the file names.
        schema: UD's own features, or the paper's UniMorph labels.
        attributes: Attributes to probe, in any letter case. Default: every eligible feature.
        values: Probe only these values. Default: every eligible one.
        missing_attributes: What to do about a named attribute that the dataset lacks, or that is not eligible.
        pos: Keep only words with these parts of speech.
        min_types: Keep a value of words only if each split has this many distinct forms with it.
        min_examples: The same for texts and spans. At its default, a lower min_types counts instead.
        split_by: Keep the dataset's splits, or deal its words anew so that no lemma, or no form, is in two splits.
        seed: Seed of everything random: splits, controls and resamples.
        model: Where the probed model is now. Default: as the result names it.
        device: Where to compute. 'auto' takes a GPU where there is one."""
