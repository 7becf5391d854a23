//! OpenAI's Responses.

mod read_answer;
mod read_request;
mod write_answer;
mod write_request;

pub(crate) use self::{
    read_answer::{Decoder, summarize},
    read_request::{item_kind, read_request},
    write_answer::{Encoder, reply},
    write_request::write_request,
};
