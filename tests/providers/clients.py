"""The three official clients, each as a function from request keywords to a complete reply."""


def create_api_caller(name, url, streams):
    if name == "anthropic":
        from anthropic import Anthropic as Client
    else:
        from openai import OpenAI as Client
    client = Client(base_url=url, api_key="none", max_retries=0)
    if name == "anthropic":
        api, options, final = client.messages, {"max_tokens": 99}, "get_final_message"
    elif name == "openai":
        api, options, final = client.chat.completions, {}, "get_final_completion"
    else:
        options = {"store": False, "include": ["reasoning.encrypted_content"]}
        api, final = client.responses, "get_final_response"

    def call(keywords):
        if not streams:
            return api.create(model="any", **options, **keywords)
        with api.stream(model="any", **options, **keywords) as stream:
            return getattr(stream, final)()

    return call
