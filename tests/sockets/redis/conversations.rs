//! Stored conversations, shared through Redis.

use understudy::StoredResponse;

use super::*;
use crate::conversations::{begin, follow_up, sent_to_backup, two_vendors};

#[actix_rt::test]
#[ignore = "needs redis-server"]
async fn another_replica_has_the_copy_until_it_is_deleted() {
    let redis = Redis::start("").await;
    let pair = Pair::new();
    let mut config = two_vendors(&pair);
    config.redis = Config::from_toml(&redis.table("copies")).unwrap().redis;
    config.conversations.share = true;
    let first = start(config.clone());
    let second = start(config);
    let id = begin(&pair, &first, true).await;

    second.send(follow_up(&id)).await.unwrap().unwrap();
    assert_eq!(sent_to_backup(&pair), ["Name a port", "Oban", "Another"]);

    let _ = second.send(StoredResponse::delete(&id).credential("ada")).await.unwrap();
    let error = first.send(follow_up(&id)).await.unwrap().unwrap_err();
    assert!(error.to_string().contains("no copy"), "{error}");
}
