//! Asking for embeddings.

use actix::Message;
use bytes::Bytes;
use serde::Deserialize;

use super::{Complete, Reply};
use crate::types::{Api, Error};

/// Asks for vectors. It fails over only to the same model, or to one that `same_as` declares identical, because
/// another model's vectors would silently spoil an index.
#[derive(Clone, Debug)]
#[must_use = "a request does nothing until it is sent to a Router"]
pub struct Embed(pub(crate) Complete);

impl Message for Embed {
    type Result = Result<Embeddings, Error>;
}

impl Embed {
    /// One vector for each of `inputs`, from the route `model`.
    pub fn new(model: impl AsRef<str>, inputs: impl IntoIterator<Item = impl Into<String>>) -> Self {
        let inputs: Vec<String> = inputs.into_iter().map(Into::into).collect();
        Self(Complete::new(model).with_api(Api::Embeddings).field("input", inputs))
    }

    /// An embeddings request as JSON.
    pub fn from_json(body: impl Into<Bytes>) -> Self {
        Self(Complete::from_json(body).with_api(Api::Embeddings))
    }

    /// Sets a field or an option as [`Complete`] does, as in `.with(|request| request.field("dimensions", 256))`.
    pub fn with(self, change: impl FnOnce(Complete) -> Complete) -> Self {
        Self(change(self.0))
    }
}

/// The reply to [`Embed`].
#[derive(Clone, Debug)]
pub struct Embeddings(Reply);

impl Embeddings {
    /// The vectors in the order of the inputs. It fails if the request asked for them in base64.
    pub fn vectors(&self) -> Result<Vec<Vec<f32>>, serde_json::Error> {
        #[derive(Deserialize)]
        struct List {
            data: Vec<Vector>,
        }
        #[derive(Deserialize)]
        struct Vector {
            #[serde(default)]
            index: usize,
            embedding: Vec<f32>,
        }
        let List { mut data } = serde_json::from_slice(self.0.bytes())?;
        data.sort_by_key(|vector| vector.index);
        Ok(data.into_iter().map(|vector| vector.embedding).collect())
    }

    /// The provider, attempts, usage, cost and untouched bytes.
    pub fn reply(&self) -> &Reply {
        &self.0
    }
}

impl From<Reply> for Embeddings {
    fn from(reply: Reply) -> Self {
        Self(reply)
    }
}
