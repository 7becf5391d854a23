//! Tokens as a provider's rate limits count them.

use std::ops::{Add, Sub};

use crate::types::Usage;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Tokens {
    pub input: u64,
    pub output: u64,
}

impl Add for Tokens {
    type Output = Self;
    fn add(self, other: Self) -> Self {
        Self { input: self.input + other.input, output: self.output + other.output }
    }
}

impl Sub for Tokens {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self { input: self.input - other.input, output: self.output - other.output }
    }
}

/// What `tpm`, `input_tpm` and `output_tpm` count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TokenKind {
    All,
    Input,
    Output,
}

impl Tokens {
    pub fn of(self, kind: TokenKind) -> u64 {
        match kind {
            TokenKind::All => self.input.saturating_add(self.output),
            TokenKind::Input => self.input,
            TokenKind::Output => self.output,
        }
    }
}

/// A vendor's way of counting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Counting {
    /// The whole prompt, and the output cap from the start.
    Standard,
    /// Neither cache reads nor the output cap, but the output as it is made.
    Anthropic,
}

impl Counting {
    /// What a request that may use `most` reserves, at a model whose answers have `usual_output` tokens.
    pub fn reserved(self, most: &Usage, usual_output: u64) -> Tokens {
        let output = match self {
            Self::Standard => most.output_tokens,
            Self::Anthropic => most.output_tokens.min(usual_output),
        };
        Tokens { input: most.input_tokens, output }
    }

    pub fn used(self, usage: &Usage) -> Tokens {
        let free = if self == Self::Anthropic { usage.cached_tokens } else { 0 };
        Tokens { input: usage.input_tokens.saturating_sub(free), output: usage.output_tokens }
    }
}
