#pragma once

namespace fsdp {

/// PyTorch's AdamW.
struct AdamW {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double epsilon = 1e-8;
  double weight_decay = 0.01;
};

/// PyTorch's SGD, without dampening or Nesterov's variant.
struct Sgd {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
};

/// PyTorch's Muon, for the hidden matrices of a model. It orthogonalises each matrix's momentum, in bf16. A parameter
/// of three dimensions counts as a stack of matrices, as the experts of a mixture are.
struct Muon {
  double lr = 1e-3;
  double momentum = 0.95;
  double weight_decay = 0.1;
  bool nesterov = true;
  int ns_steps = 5;  // It counts the Newton-Schulz iterations.
  double epsilon = 1e-7;
  /// True is PyTorch's adjust_lr_fn="match_rms_adamw", under which AdamW's rates suit Muon too. False is its
  /// "original".
  bool match_rms_adamw = true;
};

}  // namespace fsdp
