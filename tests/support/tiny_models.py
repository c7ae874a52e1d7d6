"""Real architectures at a tiny size, saved with their published key layouts, and synthetic audio to test them on."""

import json
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
import safetensors.torch
import torch
import transformers
from tokenizers import Tokenizer

SAMPLING_RATE = 16_000
VOCAB_SIZE = 700
SPECIAL_TOKENS = ["<|im_start|>", "<|im_end|>", "<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
CHAT_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
CODECS_BY_SUFFIX = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame", ".m4a": "aac", ".opus": "libopus"}
LAYOUTS_BY_CHANNEL_COUNT = {1: "mono", 2: "stereo", 6: "5.1", 8: "7.1", 16: "hexadecagonal"}
LAYER_NORM_SETTINGS = {"feat_extract_norm": "layer", "do_stable_layer_norm": True, "conv_bias": True}


def synthesize_speech(seconds=1.0, seed=0, fake=False, sampling_rate=SAMPLING_RATE):
    """Synthesize a vowel with vibrato in white noise. If `fake`, add stationary tones at 500 Hz intervals."""
    rng = np.random.default_rng(seed)
    times = np.arange(round(seconds * sampling_rate)) / sampling_rate
    f0_hz = rng.uniform(100, 200) * (1 + 0.1 * np.sin(rng.uniform(3, 9) * times))
    phase = 2 * np.pi * np.cumsum(f0_hz) / sampling_rate
    harmonics = sum(np.sin(order * phase) / order for order in range(1, 16))
    envelope = 0.6 + 0.4 * np.sin(rng.uniform(10, 20) * times)
    waveform = harmonics * envelope + 0.03 * rng.standard_normal(len(times))
    if fake:
        tones = sum(np.sin(2 * np.pi * frequency_hz * times) for frequency_hz in range(3000, 7600, 500))
        waveform = waveform + 0.08 * tones
    return (0.15 * waveform).astype(np.float32)


def write_audio(path, waveform, sampling_rate=SAMPLING_RATE, codec=None, video=False, **container_options):
    """Encode a waveform of shape (samples,) or (channels, samples). The suffix of `path` selects the container."""
    waveform = np.atleast_2d(waveform).astype(np.float32)
    layout = LAYOUTS_BY_CHANNEL_COUNT[len(waveform)]
    codec = codec or CODECS_BY_SUFFIX[path.suffix.lower()]
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(f"file:{path}", "w", container_options=container_options) as container:
        video_stream = container.add_stream("mpeg4", 5, width=32, height=32) if video else None
        audio_stream = container.add_stream(codec, sampling_rate, {"strict": "-2"}, layout=layout)
        interleaved_samples = waveform.T.reshape(1, -1).copy()
        frame = av.AudioFrame.from_ndarray(interleaved_samples, "flt", layout)
        frame.sample_rate = sampling_rate
        frame.pts = 0
        container.mux([*audio_stream.encode(frame), *audio_stream.encode()])
        if video_stream:
            container.mux([*video_stream.encode(av.VideoFrame(32, 32, "yuv420p")), *video_stream.encode()])
    return path


def write_labeled_dataset(root, real_count, fake_count, seconds=1.0, seed=0):
    """Write `root/real/000.flac`, `root/fake/000.flac` and so on, and return `root`."""
    for label, clip_count, first_seed in (("real", real_count, seed), ("fake", fake_count, seed + 1000)):
        for index in range(clip_count):
            waveform = synthesize_speech(seconds, first_seed + index, fake=label == "fake")
            write_audio(root / label / f"{index:03}.flac", waveform)
    return root


def build_tokenizer():
    """Load a byte-level BPE tokenizer with `VOCAB_SIZE` tokens, including `SPECIAL_TOKENS`.

    It is a fixed file, because the scores of the trained tiny models depend on the token IDs.
    """
    tokenizer = Tokenizer.from_file(str(Path(__file__).with_name("tiny_tokenizer.json")))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=CHAT_TEMPLATE
    )


def build_llm(config_class, **overrides):
    settings = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = config_class(vocab_size=VOCAB_SIZE, num_key_value_heads=2, initializer_range=0.2, **settings | overrides)
    return transformers.AutoModelForCausalLM.from_config(config)


def build_whisper(num_mel_bins):
    config = transformers.WhisperConfig(
        d_model=16,
        num_mel_bins=num_mel_bins,
        init_std=0.2,
        encoder_attention_heads=2,
        decoder_attention_heads=2,
        encoder_layers=3,
        decoder_layers=1,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
    )
    return transformers.WhisperForConditionalGeneration(config)


def build_wav2vec2(model_class, **settings):
    config = model_class.config_class(
        initializer_range=0.2,
        hidden_size=16,
        num_hidden_layers=3,
        num_attention_heads=2,
        intermediate_size=32,
        conv_dim=(16,) * 7,
        num_conv_pos_embeddings=16,
        num_conv_pos_embedding_groups=2,
        **settings,
    )
    return model_class(config)


@dataclass
class RawCheckpoint:
    """The config and weights of an architecture that has no transformers class."""

    config: dict
    weights: dict
    weights_name: str = "model.safetensors"
    subdirectory: str = "."

    def save_pretrained(self, directory):
        directory = directory / self.subdirectory
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "config.json").write_text(json.dumps(self.config))
        save_weights = torch.save if self.weights_name.endswith(".pt") else safetensors.torch.save_file
        save_weights(self.weights, directory / self.weights_name)


def build_layer_weights(name, *shape):
    """Return a state dict with a random weight of `shape` and a random bias."""
    fan_in = np.prod(shape[1:])
    return {f"{name}.weight": torch.randn(shape) / fan_in**0.5, f"{name}.bias": torch.randn(shape[0]) / 9}


def build_eat(hidden_size=16):
    weights = build_layer_weights("local_encoder.proj", hidden_size, 1, 16, 16)
    weights |= build_layer_weights("pre_norm", hidden_size)
    weights |= build_layer_weights("head", 5, hidden_size)
    weights["extra_tokens"] = torch.randn(1, 1, hidden_size)
    weights["fixed_positional_encoder.positions"] = torch.randn(1, 256, hidden_size) / 4
    block_shapes = {
        "attn.qkv": (3 * hidden_size, hidden_size),
        "attn.proj": (hidden_size, hidden_size),
        "norm1": (hidden_size,),
        "norm2": (hidden_size,),
        "mlp.fc1": (4 * hidden_size, hidden_size),
        "mlp.fc2": (hidden_size, 4 * hidden_size),
    }
    for block_index in range(3):
        for name, shape in block_shapes.items():
            weights |= build_layer_weights(f"blocks.{block_index}.{name}", *shape)
    config = {
        "model_type": "eat",
        "embed_dim": hidden_size,
        "depth": 3,
        "num_heads": 2,
        "auto_map": {"AutoModel": "a.B"},
    }
    return RawCheckpoint(config, {f"model.{name}": weight for name, weight in weights.items()})


def build_speechtokenizer(num_filters=2, hidden_size=8):
    convolution_shapes = {"0": (num_filters, 1, 7)}
    channels = num_filters
    for index, stride in zip((1, 4, 7, 10), (2, 4, 5, 8), strict=True):
        convolution_shapes[f"{index}.shortcut"] = (channels, channels, 1)
        convolution_shapes[f"{index}.block.1"] = (channels // 2, channels, 3)
        convolution_shapes[f"{index}.block.3"] = (channels, channels // 2, 1)
        convolution_shapes[f"{index + 2}"] = (2 * channels, channels, 2 * stride)
        channels *= 2
    convolution_shapes["15"] = (hidden_size, 2 * channels, 7)

    lstm = torch.nn.LSTM(channels, channels, 2, bidirectional=True)
    weights = {f"encoder.model.13.lstm.{name}": weight for name, weight in lstm.state_dict().items()}
    for name, shape in convolution_shapes.items():
        prefix = f"encoder.model.{name}.conv.conv"
        weights[f"{prefix}.weight_g"] = 1 + torch.rand(shape[0], 1, 1) / 2
        weights[f"{prefix}.weight_v"] = torch.randn(shape)
        weights[f"{prefix}.bias"] = torch.randn(shape[0]) / 99
    for codebook_index in range(8):
        prefix = f"quantizer.vq.layers.{codebook_index}._codebook"
        weights[f"{prefix}.embed"] = torch.randn(32, hidden_size) / (2 + 2 * codebook_index)
        weights[f"{prefix}.embed_avg"] = torch.randn(32, hidden_size)
    config = {
        "n_filters": num_filters,
        "strides": [8, 5, 4, 2],
        "dimension": hidden_size,
        "lstm_layers": 2,
        "n_q": 8,
        "codebook_size": 32,
    }
    return RawCheckpoint(config, weights, "SpeechTokenizer.pt", "speechtokenizer_hubert_avg")


def build_dac():
    config = transformers.DacConfig(
        downsampling_ratios=[2, 4, 5, 8],
        sampling_rate=SAMPLING_RATE,
        encoder_hidden_size=2,
        decoder_hidden_size=16,
        n_codebooks=8,
        codebook_size=32,
    )
    model = transformers.DacModel(config)
    for module in model.modules():
        if isinstance(module, torch.nn.Conv1d):
            torch.nn.init.kaiming_normal_(module.weight, nonlinearity="linear")
    return model


def build_omni():
    config = transformers.Qwen2_5OmniThinkerConfig(
        audio_config={
            "d_model": 16,
            "encoder_layers": 2,
            "encoder_attention_heads": 2,
            "encoder_ffn_dim": 32,
            "output_dim": 32,
            "initializer_range": 0.2,
        },
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
        text_config={
            "vocab_size": VOCAB_SIZE,
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "initializer_range": 0.2,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [2, 1, 1]},
        },
        audio_start_token_id=2,
        audio_token_index=3,
        audio_end_token_id=4,
        vision_start_token_id=699,
    )
    weights = {}
    for name, weight in transformers.Qwen2_5OmniThinkerForConditionalGeneration(config).state_dict().items():
        published_name = name.removeprefix("model.").replace("language_model.", "model.")
        weights[f"thinker.{published_name}"] = weight.clone()
    return RawCheckpoint({"model_type": "qwen2_5_omni", "thinker_config": json.loads(config.to_json_string())}, weights)


ENCODERS = {
    "whisper": lambda: build_whisper(80),
    "whisper-v3": lambda: build_whisper(128),
    "wav2vec2": lambda: build_wav2vec2(transformers.Wav2Vec2ForCTC),
    "xls-r": lambda: build_wav2vec2(transformers.Wav2Vec2ForPreTraining, **LAYER_NORM_SETTINGS),
    "wavlm": lambda: build_wav2vec2(transformers.WavLMModel),
    "wavlm-large": lambda: build_wav2vec2(transformers.WavLMModel, **LAYER_NORM_SETTINGS),
    "eat": build_eat,
    "dac": build_dac,
    "speechtokenizer": build_speechtokenizer,
}
LLMS = {
    "qwen2": lambda: build_llm(transformers.Qwen2Config, tie_word_embeddings=True),
    "qwen3": lambda: build_llm(transformers.Qwen3Config, head_dim=8),
    "llama": lambda: build_llm(transformers.LlamaConfig),
    "sliding": lambda: build_llm(transformers.MistralConfig, sliding_window=12),
    "omni": build_omni,
    "hybrid": lambda: build_llm(transformers.Lfm2Config, layer_types=["conv", "full_attention"]),
}


def get_base_model(root, name):
    """Return the directory of the model `name` in `ENCODERS` or `LLMS` as a string, and create it on first use."""
    directory = root / name
    if not directory.exists():
        build_model = (ENCODERS | LLMS)[name]
        with torch.random.fork_rng():
            torch.manual_seed(0)
            build_model().save_pretrained(directory)
        if name in LLMS:
            build_tokenizer().save_pretrained(directory)
    return str(directory)


def train_classifier(output_directory, labels=("real", "fake")):
    """Train a transformers audio classifier until it separates the classes well enough to be calibrated."""
    torch.manual_seed(0)
    model = build_wav2vec2(transformers.Wav2Vec2ForSequenceClassification, id2label=dict(enumerate(labels))).eval()
    feature_extractor = transformers.Wav2Vec2FeatureExtractor()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    waveforms = [synthesize_speech(0.25, seed, seed % 2) for seed in range(8)]
    inputs = feature_extractor(waveforms, sampling_rate=SAMPLING_RATE, return_tensors="pt")
    for _ in range(20):
        optimizer.zero_grad()
        model(**inputs, labels=torch.arange(8) % 2).loss.backward()
        optimizer.step()
    model.save_pretrained(output_directory)
    feature_extractor.save_pretrained(output_directory)
    return output_directory
