# Every baseline detector, and the ablations from its paper.
cells:
  probe: {detector: probe}
  cnn-lstm: {detector: cnn-lstm}
  mfaan: {detector: mfaan}
  coherence: {detector: coherence}
  coherence, 0.5 s: {detector: coherence, window_seconds: 0.5}
  ensemble:
    detector: ensemble
    members: [../probe/model, ../cnn-lstm/model, ../mfaan/model, ../coherence-0.5-s/model]

  cnn-lstm, late fusion: {detector: cnn-lstm, fusion: late}
  cnn-lstm, spectrogram: {detector: cnn-lstm, features: spectrogram}
  cnn-lstm, MFCC: {detector: cnn-lstm, features: mfcc}
  cnn-lstm, MFCC, CNN only: {detector: cnn-lstm, features: mfcc, architecture: cnn}
  cnn-lstm, MFCC, LSTM only: {detector: cnn-lstm, features: mfcc, architecture: lstm}
  cnn-lstm, MFCC, no dropout: {detector: cnn-lstm, features: mfcc, dropout: 0}
  cnn-lstm, MFCC, 64 units: {detector: cnn-lstm, features: mfcc, lstm_units: 64}
  cnn-lstm, MFCC and CQCC: {detector: cnn-lstm, features: [mfcc, cqcc]}
  cnn-lstm, MFCC and chroma: {detector: cnn-lstm, features: [mfcc, chroma]}
  cnn-lstm, MFCC, CQCC and chroma: {detector: cnn-lstm, features: [mfcc, cqcc, chroma]}

  mfaan, MFCC: {detector: mfaan, features: mfcc}
  mfaan, LFCC: {detector: mfaan, features: lfcc}
  mfaan, chroma: {detector: mfaan, features: chroma}
  mfaan, baseline CNN: {detector: mfaan, architecture: cnn}

  coherence, 0.5 s, all 29: {detector: coherence, window_seconds: 0.5, selection: none}
  coherence, 0.5 s, all 29, CORAL: {detector: coherence, window_seconds: 0.5, selection: none, adaptation: coral}
  coherence, 0.5 s, all 29, MMD: {detector: coherence, window_seconds: 0.5, selection: none, adaptation: mmd}
  coherence, 0.5 s, percentile rule: {detector: coherence, window_seconds: 0.5, rule: percentile}
