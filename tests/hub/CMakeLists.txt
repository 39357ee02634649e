fsdp_add_suite(hub SOURCES hub_cache_test.cpp model_source_test.cpp pretrained_test.cpp LINK model_references test_ranks)
