package admin_test

import (
	"context"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/warren/warren"
	"github.com/warren/warren/access"
	"github.com/warren/warren/admin"
)

func Example() {
	ctx := context.Background()
	b, err := warren.New(warren.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer b.Close()
	emails, err := b.DefaultVhost().DeclareQueue(ctx, "emails", warren.QueueConfig{})
	if err == nil {
		err = emails.Publish(ctx, warren.Message{Body: []byte("welcome")})
	}
	if err != nil {
		log.Fatal(err)
	}

	var users access.Users
	err = users.Set(access.User{Name: "ops", Password: access.HashPassword("secret"), Tags: []string{access.Monitoring}, AllVhosts: true})
	if err != nil {
		log.Fatal(err)
	}
	h, err := admin.New(b, admin.Config{Users: &users})
	if err != nil {
		log.Fatal(err)
	}
	mux := http.NewServeMux()
	mux.Handle("/broker/", http.StripPrefix("/broker", h))

	request, answer := httptest.NewRequest(http.MethodGet, "/broker/api/queues/%2F/emails?columns=messages,consumers", nil), httptest.NewRecorder()
	request.SetBasicAuth("ops", "secret")
	mux.ServeHTTP(answer, request)
	fmt.Print(answer.Body)
	// Output: {"consumers":0,"messages":1}
}
