//! Anthropic's Messages.

mod read_answer;
mod read_request;
mod write_answer;
mod write_request;

pub(crate) use self::{
    read_answer::{Decoder, summarize},
    read_request::read_request,
    write_answer::{Encoder, reply},
    write_request::write_request,
};
