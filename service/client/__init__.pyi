# Written by `make stubs` from the fields of the requests. Edit those instead.
# mypy: ignore-errors

from service.client.client import Client as _Client
from service.client.connection import ServiceError as ServiceError
from service.client.jobs import JobFailedError as JobFailedError
from service.client.jobs import RemoteJob as RemoteJob
from typing import Any, Literal, Optional, Union
import os
import probing.data.inspection
import probing.outcomes.ablate
import probing.outcomes.answer
import probing.outcomes.apply
import probing.outcomes.cards
import probing.outcomes.monitor
import probing.outcomes.patch
import probing.outcomes.probe
import probing.outcomes.steer
import probing.outcomes.study
import probing.outcomes.tagger
import probing.outcomes.transfer
import service.client.jobs
import typing

class Client(_Client):
    def submit(self, dataset: Any = None, *, dev_file: str | None = None, test_file: str | None = None, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], missing_attributes: Literal['fail', 'skip'] = 'fail', pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0, model: str = 'google-bert/bert-base-multilingual-cased', revision: str | None = None, layers: Union[list[int], Literal['last', 'all']] = ..., site: str | None = ..., sae: str | None = None, start_token: bool = True, chat: bool = False, template_options: dict[str, bool | int | str] = {}, special_tokens: bool = False, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', pooling: Literal['mean', 'first', 'last', 'max'] = 'mean', tokens: Literal['all', 'user', 'assistant', 'template'] = 'all', long_sentences: Literal['window', 'drop'] = 'window', drop_as_mbert: bool = False, vectors_type: Literal['float32', 'float16'] = 'float32', preset: Optional[Literal['paper', 'neurons']] = None, joint: bool = ..., labels_from: str | None = None, min_confidence: float = 0.9, train_share: float = 1.0, k: int = ..., estimator: Literal['blend', 'map', 'mle'] = 'blend', diagonal: bool = False, imitate: bool = ..., prior_strength: float | None = None, prior_dof: float | None = None, criterion: Literal['likelihood', 'mi', 'accuracy'] = 'likelihood', engine: Literal['auto', 'numba', 'torch', 'triton'] = 'auto', bootstrap: int = 1000, lower_bounds: bool = False, folds: Union[int, Literal['auto'], NoneType] = ..., baselines: list[typing.Literal['dense', 'text']] = ..., stability: int = 0, dev_score: bool = False, controls: list[typing.Literal['random_labels', 'untrained']] = [], rankings: list[typing.Literal['random', 'probeless', 'linear', 'rotation', 'one_vs_rest']] = [], given_dimensions: list[int | str] = [], plot_pairs: list[tuple[int | str, int | str]] = [], cards: bool = ..., card_corpus: str | None = None, name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.probe.ProbeOutcome]:
        """Queue a probe.

        Args:
            dataset: A path, a name, an upload's id, or a table in memory.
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
            model: A Hugging Face model or folder, a fastText or GloVe file, fasttext:LANG, a file of precomputed vectors, or tagger:FOLDER.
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
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def inspect(self, dataset: Any = None, *, upload: bool = True, dev_file: str | None = None, test_file: str | None = None, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], missing_attributes: Literal['fail', 'skip'] = 'fail', pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0) -> probing.data.inspection.Inspection:
        """What a dataset offers to probe. This queues nothing.

        Args:
            dataset: A path, a name, an upload's id, or a table in memory.
            upload: Upload the dataset if it is on this machine. Otherwise its path is the server's.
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
            seed: Seed of everything random: splits, controls and resamples."""

    def apply(self, result: Union[service.client.jobs.RemoteJob[Any], str], file: str | os.PathLike[str], *, text_column: str | list[str] | None = None, attributes: list[str] = [], layers: list[int] = [], model: str | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto', name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.apply.ApplyOutcome]:
        """Queue a stored probe's predictions for new text.

        Args:
            result: A finished probe: its job, or its id.
            file: CoNLL-U, a table, or one text on each line.
            text_column: A table's column of texts. Default: the one with the probed column's heading, or the obvious one.
            attributes: Use only the results for these attributes. Default: all.
            layers: Use only the results at these layers. Default: all.
            model: Where the probed model is now, or precomputed vectors of the new text. Default: as the result names it.
            device: Where to compute. 'auto' takes a GPU where there is one.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def cards(self, result: Union[service.client.jobs.RemoteJob[Any], str, NoneType] = None, *, dimensions: list[str] = [], sae: str | None = None, card_corpus: str | None = None, attributes: list[str] = [], layers: list[int] = [], dataset: str | None = None, model: str | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto', name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.cards.CardsOutcome]:
        """Queue the cards of a stored probe's dimensions, or of a model's `dimensions` by name.

        Args:
            result: A finished probe: its job, or its id.
            dimensions: Show these, as L4.mlp.669 or L3N669. With a result, each is also ranked by how well it alone reads the label.
            sae: Without a result, the sparse autoencoder whose features are named.
            card_corpus: Also show what each dimension does on this text: CoNLL-U, a table, or one text on each line.
            attributes: Use only the results for these attributes. Default: all.
            layers: Use only the results at these layers. Default: all.
            dataset: Where the probed dataset is now. Default: as its request names it.
            model: The model whose dimensions are named, or where the probed one is now.
            device: Where to compute. 'auto' takes a GPU where there is one.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def ablate(self, dataset: Any, *, dev_file: str | None = None, test_file: str | None = None, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], missing_attributes: Literal['fail', 'skip'] = 'fail', pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0, model: str | None = None, revision: str | None = None, layers: Union[list[int], Literal['last', 'all']] = 'all', site: str | None = None, sae: str | None = None, start_token: bool = True, chat: bool = False, template_options: dict[str, bool | int | str] = {}, special_tokens: bool = False, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', pooling: Literal['mean', 'first', 'last', 'max'] = 'mean', tokens: Literal['all', 'user', 'assistant', 'template'] = 'all', long_sentences: Literal['window', 'drop'] = 'window', drop_as_mbert: bool = False, vectors_type: Literal['float32', 'float16'] = 'float32', unit: Literal['dimension', 'head'] = 'dimension', dimensions: list[str] = [], from_result: str | None = None, to: Literal['others', 'zero', 'mean'] = 'others', k: int = 10, examples: int | None = None, name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.ablate.AblateOutcome]:
        """Queue an ablation of the neurons that a model relies on.

        Args:
            dataset: A path, a name, an upload's id, or a table in memory.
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
            model: A causal or masked language model, or a classifier of pictures or sound. Default: the result's.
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
            examples: Held-out examples of the value, and as many of the others. Default: about 1,500 sub-tokens of each.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def patch(self, pairs: Any, *, model: str = None, revision: str | None = None, layers: Union[list[int], Literal['last', 'all']] = 'last', site: str | None = None, sae: str | None = None, start_token: bool = True, chat: bool = False, template_options: dict[str, bool | int | str] = {}, special_tokens: bool = False, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', test_file: str | None = None, prefix_column: str | None = None, other_prefix_column: str | None = None, answer_column: str | None = None, other_answer_column: str | None = None, answer_ids: bool = False, label_column: str | None = None, add_space: bool = True, joint: bool = False, unit: Literal['dimension', 'head'] = 'dimension', position: Optional[Literal['last', 'differing', 'all']] = None, k: int = 50, from_result: str | None = None, attribute: str | None = None, bootstrap: int = 1000, seed: int = 0, name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.patch.PatchOutcome]:
        """Queue patching on minimal pairs.

        Args:
            pairs: A file, a folder, an upload's id, or a table in memory.
            model: A causal or masked Hugging Face model, or its folder.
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
            seed: Seed of the split, the random ranking and the resamples.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def steer(self, result: Union[service.client.jobs.RemoteJob[Any], str], prompts: Any, *, attribute: str | None = None, layer: int | None = None, toward: str | None = None, erase: bool = False, text_column: str | None = None, chat: bool = False, strengths: list[float] = [], controls: list[typing.Literal['selected', 'random', 'dense']] = ['selected', 'random', 'dense'], instruction: str | None = None, max_new_tokens: int = 30, samples: int = 1, temperature: float | None = None, judge: str | None = None, judge_label: str | None = None, loss_text: str | None = None, dense_layer: int | None = None, dataset: str | None = None, model: str | None = None, batch_size: int = 64, seed: int = 0, device: Literal['auto', 'cpu', 'cuda'] = 'auto', name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.steer.SteerOutcome]:
        """Queue steering by a stored probe.

        Args:
            result: A finished probe: its job, or its id.
            prompts: A file, a table in memory, or a list of texts or conversations.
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
            device: Where to compute. 'auto' takes a GPU where there is one.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def monitor(self, result: Union[service.client.jobs.RemoteJob[Any], str], texts: Any, *, attribute: str | None = None, layer: int | None = None, value: str = None, calibration: str = None, false_positive_rate: float = 0.01, dataset: str | None = None, model: str | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto', text_column: str | list[str] | None = None, name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.monitor.MonitorOutcome]:
        """Queue the watching of texts by a stored probe.

        Args:
            result: A finished probe: its job, or its id.
            texts: A file, a table in memory, or a list of texts or conversations. So is `calibration`.
            attribute: Which attribute, if the probe has several.
            layer: Which layer, if the probe has several.
            value: The value to watch for. For a numeric label, 'high' or 'low'.
            calibration: Ordinary texts, as long as those to be watched, on which to set the threshold.
            false_positive_rate: The share of ordinary texts that may be flagged.
            dataset: Where the probed dataset is now. Default: as its request names it.
            model: Where the probed model is now. Default: as the result names it.
            device: Where to compute. 'auto' takes a GPU where there is one.
            text_column: A table's column of texts. Default: the obvious one.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def transfer(self, result: Union[service.client.jobs.RemoteJob[Any], str], dataset: Any, *, dev_file: str | None = None, test_file: str | None = None, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], missing_attributes: Literal['fail', 'skip'] = 'fail', pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0, model: str | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto', name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.transfer.TransferOutcome]:
        """Queue the scoring of a stored probe on a second labelled dataset.

        Args:
            result: A finished probe: its job, or its id.
            dataset: A path, a name, an upload's id, or a table in memory.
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
            device: Where to compute. 'auto' takes a GPU where there is one.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def answer(self, questions: Any, *, model: str = None, text_column: str | None = None, answer_column: str | None = None, judge: str | None = None, samples: int = 3, temperature: float | None = None, max_new_tokens: int = 24, template_options: dict[str, bool | int | str] = {}, batch_size: int = 64, seed: int = 0, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.answer.AnswerOutcome]:
        """Queue the labelling of questions by a model's answers.

        Args:
            questions: A file, an upload's id, or a table in memory.
            model: A causal Hugging Face model. If it has a chat template, each question is the user's turn.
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
            device: Where to compute. 'auto' takes a GPU where there is one.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def study(self, source: str | os.PathLike[str] | None = None, *, text_column: str | list[str] | None = None, label_columns: list[str] = [], label_type: Optional[Literal['class', 'number']] = None, group_column: str | None = None, split_column: str | None = None, entities: bool = False, spans: bool = True, language: str | None = None, schema: Literal['ud', 'unimorph'] = 'ud', attributes: list[str] = [], values: list[str] = [], pos: list[str] = [], min_types: int = 100, min_examples: int = 3, split_by: Literal['treebank', 'lemma', 'form'] = 'treebank', seed: int = 0, revision: str | None = None, layers: Union[list[int], Literal['last', 'all']] = ..., site: str | None = ..., sae: str | None = None, start_token: bool = True, chat: bool = False, template_options: dict[str, bool | int | str] = {}, special_tokens: bool = False, precision: Literal['auto', 'float32', 'tf32', 'bfloat16', 'float16'] = 'auto', device: Literal['auto', 'cpu', 'cuda'] = 'auto', pooling: Literal['mean', 'first', 'last', 'max'] = 'mean', tokens: Literal['all', 'user', 'assistant', 'template'] = 'all', long_sentences: Literal['window', 'drop'] = 'window', drop_as_mbert: bool = False, vectors_type: Literal['float32', 'float16'] = 'float32', preset: Optional[Literal['paper', 'neurons']] = None, joint: bool = ..., labels_from: str | None = None, min_confidence: float = 0.9, train_share: float = 1.0, k: int = ..., estimator: Literal['blend', 'map', 'mle'] = 'blend', diagonal: bool = False, imitate: bool = ..., prior_strength: float | None = None, prior_dof: float | None = None, criterion: Literal['likelihood', 'mi', 'accuracy'] = 'likelihood', engine: Literal['auto', 'numba', 'torch', 'triton'] = 'auto', bootstrap: int = 1000, lower_bounds: bool = False, folds: Union[int, Literal['auto'], NoneType] = ..., baselines: list[typing.Literal['dense', 'text']] = ..., stability: int = 0, dev_score: bool = False, controls: list[typing.Literal['random_labels', 'untrained']] = [], rankings: list[typing.Literal['random', 'probeless', 'linear', 'rotation', 'one_vs_rest']] = [], given_dimensions: list[int | str] = [], plot_pairs: list[tuple[int | str, int | str]] = [], cards: bool = ..., card_corpus: str | None = None, name: str | None = None, datasets: list[str | dict[str, typing.Any]] = None, models: list[str | dict[str, typing.Any]] = [ModelEntry(model='google-bert/bert-base-multilingual-cased', name=None, revision=None, layers=None, pooling=None, site=None, sae=None, joint=None, step=None, steps=None)], estimators: list[typing.Literal['blend', 'map', 'mle']] = [], seeds: list[int] = [], share_values: bool = True, transfer: bool = False, ud_folder: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.study.StudyOutcome]:
        """Queue a study.

        Args:
            source: A TOML file or a name such as "paper", whose fields those given here beat.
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
            name: What lists and MLflow call the job.
            datasets: Each as a probe's dataset is given, or as a table with `dataset` and its own options.
            models: Each as a probe's model is given, or as a table with `model` and its own options.
            estimators: Probe with each of these in turn, in place of `estimator`.
            seeds: Repeat every probe with each of these, in place of `seed`. On a dataset's own splits, each learns from its own 80% of train and dev.
            share_values: Probe only the values that are eligible in every dataset and with every seed. The paper preset turns it off.
            transfer: Score each dataset's dimensions on every other dataset.
            ud_folder: Look for UD names in this folder instead of downloading them, and skip those that it lacks.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def train_tagger(self, target: str | os.PathLike[str], *, architecture: Literal['factor_graph', 'baseline'] = 'factor_graph', pairwise: bool = True, transitions: bool = True, encoder: str | None = None, encoder_revision: str | None = None, encoder_layer: int | None = None, hidden_width: int | None = None, output_layer: Literal['paper', 'joint'] = 'paper', character_width: int = 128, lstm_width: int = 256, lstm_layers: int = 2, dropout: float = 0.2, preset: Literal['multilingual', 'paper'] = 'multilingual', source: str | None = None, target_size: int | None = None, source_size: int | None = None, target_language: str | None = None, source_language: str | None = None, upsample: int | None = None, epochs: int = 10, patience: int = 3, batch_size: int = 16, learning_rate: float = 0.001, table_learning_rate: float | None = None, schedule: Literal['constant', 'linear'] = 'constant', seed: int = 0, device: Literal['auto', 'cpu', 'cuda'] = 'auto', name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.tagger.TaggerOutcome]:
        """Queue a tagger's training. Later requests name the tagger by this job's id.

        Args:
            target: The treebank of the language to tag.
            architecture: Predict each category in a factor graph, or a whole bundle with one softmax.
            pairwise: Use a factor for each pair of categories within a word.
            transitions: Use a factor for each category between neighbouring words.
            encoder: A frozen model to use instead of the LSTMs: anything that a probe takes as its model.
            encoder_revision: Branch, tag or commit of a Hugging Face encoder.
            encoder_layer: The frozen encoder's layer. Default: the last.
            hidden_width: Put a layer of this width over the frozen encoder. It also reads the characters at each word's ends.
            output_layer: 'paper' is one for each language, or one in all for the baseline. 'joint' adds the two kinds up.
            character_width: Width of a character's vector.
            lstm_width: Width of each direction of both LSTMs.
            lstm_layers: Layers in each of the two LSTMs.
            dropout: Dropout between LSTM layers, or on a frozen encoder's vectors and the layer over them.
            preset: 'multilingual' puts the factor graph over frozen XLM-R, and fills the options that it needs. 'paper' is the paper's model, with LSTMs, and is implied by an LSTM's option. An explicit option beats either.
            source: The treebank of a related language. Without it, the tagger learns from the target alone.
            target_size: Train on only the first this many target sentences.
            source_size: Train on only the first this many source sentences.
            target_language: The target's language code. Default: from the file names.
            source_language: The source's language code. Default: from the file names.
            upsample: Times that an epoch shows each target sentence. Default: about 1000 sentences, 10 times at most.
            epochs: The most passes over the training sentences.
            patience: Stop after this many epochs without a better micro F1 on dev.
            batch_size: Sentences in each step.
            learning_rate: Adam's step size.
            table_learning_rate: The step size for the pairwise and transition tables. Default: the same.
            schedule: 'linear' lowers the step sizes to zero by the last epoch's end.
            seed: Seed of the first weights, the order of sentences and dropout.
            device: Where to compute. 'auto' takes a GPU where there is one.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def evaluate_tagger(self, tagger: str, dataset: Any = None, *, language: str | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto', split: Optional[Literal['train', 'dev', 'test']] = None, name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.tagger.EvaluationOutcome]:
        """Queue the scoring of a trained tagger against a treebank.

        Args:
            tagger: The id of the job that trained the tagger, or its folder on the server.
            dataset: A path, a name, an upload's id, or a table in memory.
            language: Which of the tagger's languages the words are in. Default: its target.
            device: Where to compute. 'auto' takes a GPU where there is one.
            split: The split to score. Default: test, or else dev, or else train.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""

    def tag(self, tagger: str, file: str | os.PathLike[str], *, language: str | None = None, device: Literal['auto', 'cpu', 'cuda'] = 'auto', format: Literal['auto', 'conllu', 'text'] = 'auto', name: str | None = None, tags: dict[str, str] = {}, idempotency_key: str | None = None, time_limit: int | None = None, upload: bool = True) -> service.client.jobs.RemoteJob[probing.outcomes.tagger.TaggingOutcome]:
        """Queue the tagging of a file. The answer is the job's artifact tagged.conllu.

        Args:
            tagger: The id of the job that trained the tagger, or its folder on the server.
            file: CoNLL-U, or one tokenised sentence on each line.
            language: Which of the tagger's languages the words are in. Default: its target.
            device: Where to compute. 'auto' takes a GPU where there is one.
            format: How to read the file. 'auto' goes by its name and its first lines.
            name: What lists and MLflow call the job.
            tags: Tags to find the job by, here and in MLflow. A tag's name has letters, digits, `_`, `-` and `.`.
            idempotency_key: One call makes one job, however often it is sent. With the same key, a later call gives that job too.
            time_limit: Seconds that the job may run, if fewer than the server allows.
            upload: Upload the files on this machine that the request names. Otherwise every path is the server's."""
